package main

import (
	"context"
	"slices"

	"github.com/spf13/cobra"

	"github.com/tailrace/tailrace/internal/config"
	"github.com/tailrace/tailrace/internal/fault"
)

func serveCommand(o *options) *cobra.Command {
	var name string
	command := &cobra.Command{
		Use:       "serve capture|control|apply-postgres|apply-snowflake",
		Short:     "Run one service against the NATS server in bus.url",
		Example:   "  tailrace serve apply-postgres --name replica",
		ValidArgs: []string{"capture", "control", "apply-postgres", "apply-snowflake"},
		Args:      cobra.MatchAll(cobra.ExactArgs(1), cobra.OnlyValidArgs),
		RunE:      func(command *cobra.Command, args []string) error { return serve(command.Context(), o, args[0], name) },
	}
	command.Flags().StringVar(&name, "name", "", "limit an applier to this `target`")
	return command
}

func serve(ctx context.Context, o *options, service, name string) error {
	settings, err := o.load()
	if err != nil {
		return err
	}
	applier := service != "capture" && service != "control"
	targets, err := pickTargets(settings, name)
	if err != nil {
		return err
	}
	targets = slices.DeleteFunc(targets, func(target config.Target) bool { return (target.Postgres != nil) != (service == "apply-postgres") })
	switch {
	case settings.Bus.URL == "":
		return usageError{fault.New("separate services need a NATS server to talk through").
			WithFix("set bus.url in the configuration file, or use tailrace run")}
	case !applier && name != "":
		return usageError{fault.New("--name picks a target, which %s does not need", service).WithFix("leave it out")}
	case applier && len(targets) == 0:
		return usageError{fault.New("the configuration has no such target for %s", service).WithFix("check targets: and --name")}
	}

	err = runProcess(ctx, o, settings, func(ctx context.Context, p *process) error {
		switch service {
		case "capture":
			return p.startCapture(ctx, consent{})
		case "control":
			_, err := p.startControl(ctx, false)
			return err
		default:
			return p.startAppliers(ctx, targets, consent{})
		}
	})
	if ctx.Err() != nil {
		o.logger().Info("stopped")
		return nil //nolint:nilerr // A signal is how a service ends.
	}
	return err
}

// pickTargets returns the target that --name names, or all of them.
func pickTargets(settings *config.Config, name string) ([]config.Target, error) {
	targets := slices.DeleteFunc(slices.Clone(settings.Targets), func(target config.Target) bool { return name != "" && target.Name != name })
	if len(targets) == 0 {
		return nil, usageError{fault.New("the configuration has no target %q", name).WithFix("check targets: and --name")}
	}
	return targets, nil
}
