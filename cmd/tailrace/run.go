package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/tailrace/tailrace/services/control"
)

// errDone ends the services of a run that has done its work.
var errDone = errors.New("done")

func runCommand(o *options) *cobra.Command {
	var once, yes bool
	command := &cobra.Command{
		Use:   "run",
		Short: "Run all services in one process",
		Long:  "Run loads what the targets lack and then streams changes until it is stopped.",
		Example: `  tailrace run --source postgres://app@db/shop --target postgres://app@replica/shop
  tailrace run --once --json`,
		Args: cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error { return run(command.Context(), o, once, yes) },
	}
	command.Flags().BoolVar(&once, "once", false, "catch up to the source's present position, confirm it and exit")
	command.Flags().BoolVarP(&yes, "yes", "y", false, "do not ask before creating the slot and publication, or before a first load replaces existing rows")
	return command
}

func run(ctx context.Context, o *options, once, yes bool) error {
	settings, err := o.load()
	if err != nil {
		return err
	}
	var outcome control.Outcome
	err = runProcess(ctx, o, settings, func(ctx context.Context, p *process) error {
		service, err := p.startAll(ctx, once, consent{ask: !yes, overwrite: yes})
		if err != nil {
			return err
		}
		if !once {
			return service.AwaitHopeless(ctx)
		}
		if outcome, err = service.CatchUp(ctx); err != nil {
			return err
		}
		return errDone
	})
	switch {
	case errors.Is(err, errDone):
		err = nil
	case ctx.Err() != nil && once:
		return errors.New("interrupted before the targets had caught up; the next run goes on from what they have committed")
	case ctx.Err() != nil:
		o.logger().Info("stopped")
		return nil //nolint:nilerr // A signal is how a run ends.
	}
	if outcome.Position == 0 {
		return err
	}
	return errors.Join(err, printOutcome(outcome, o.json))
}

func printOutcome(outcome control.Outcome, asJSON bool) error {
	if asJSON {
		return json.NewEncoder(os.Stdout).Encode(struct {
			LoadedRows uint64 `json:"loaded_rows"`
			Changes    uint64 `json:"changes"`
			Position   string `json:"position"`
		}{outcome.LoadedRows, outcome.Changes, outcome.Position.String()})
	}
	_, err := fmt.Printf("Loaded %s rows and applied %s changes, up to %s.\n",
		humanize.Comma(int64(outcome.LoadedRows)), humanize.Comma(int64(outcome.Changes)), outcome.Position)
	return err
}
