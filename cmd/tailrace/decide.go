package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tailrace/tailrace/internal/config"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/terminal"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
	"github.com/tailrace/tailrace/services/control"
)

func resyncCommand(o *options) *cobra.Command {
	f := &finder{options: o}
	request := &pb.DecideRequest{Decision: &pb.Decision{Kind: pb.Decision_KIND_RESYNC}}
	var all bool
	command := &cobra.Command{
		Use:   "resync TABLE…",
		Short: "Load tables again while the others stream",
		Long: "Resync has the running pipeline load the tables again, and returns once that has begun; tailrace wait returns when it is done.\n" +
			"If the pipeline is not running, resync loads them and catches up, as run --once does.",
		Example: "  tailrace resync public.orders\n  tailrace resync --all --name warehouse",
		RunE: func(command *cobra.Command, tables []string) error {
			if all == (len(tables) > 0) {
				return usageError{fault.New("resync needs either tables or --all").WithFix("see tailrace resync --help")}
			}
			return f.decide(command.Context(), request, tables, "Resync")
		},
	}
	f.addFlag(command)
	command.Flags().BoolVar(&all, "all", false, "load every table again")
	command.Flags().BoolVarP(&request.Decision.Overwrite, "yes", "y", false, "also replace rows that Tailrace did not write")
	command.Flags().StringVar(&request.Target, "name", "", "only in this `target`")
	return command
}

func acceptCommand(o *options) *cobra.Command {
	f := &finder{options: o}
	request := &pb.DecideRequest{Decision: &pb.Decision{Kind: pb.Decision_KIND_ACCEPT}}
	var ignore bool
	command := &cobra.Command{
		Use:     "accept TABLE…",
		Short:   "Let a schema change or truncate that stopped a target go through",
		Example: "  tailrace accept public.orders",
		Args:    cobra.MinimumNArgs(1),
		RunE: func(command *cobra.Command, tables []string) error {
			if ignore {
				request.Decision.Kind = pb.Decision_KIND_IGNORE
			}
			return f.decide(command.Context(), request, tables, "Accepted the change")
		},
	}
	f.addFlag(command)
	command.Flags().BoolVar(&ignore, "ignore", false, "skip the truncate, and keep the target's rows")
	command.Flags().StringVar(&request.Target, "name", "", "only in this `target`")
	return command
}

// decide gives a decision to the running pipeline, or starts one for the purpose.
func (f *finder) decide(ctx context.Context, request *pb.DecideRequest, tables []string, outcome string) error {
	for _, table := range tables {
		if _, err := config.ParseTableName(table); err != nil {
			return usageError{err}
		}
	}
	request.Decision.Tables = tables
	var response *pb.DecideResponse
	client, _, err := f.find(ctx)
	if err == nil {
		response, err = client.Decide(ctx, request)
		err = cmp.Or(control.Refusal(err), err)
	} else if errors.Is(err, control.ErrNotRunning) && f.controlURL == "" {
		response, err = f.decideAlone(ctx, request)
	}
	if err != nil {
		return err
	}
	if f.json {
		return terminal.PrintJSON(response)
	}
	_, err = fmt.Printf("%s of %s.\n", outcome, terminal.Printable(strings.Join(response.Tables, ", ")))
	return err
}

func (f *finder) decideAlone(ctx context.Context, request *pb.DecideRequest) (*pb.DecideResponse, error) {
	response := new(pb.DecideResponse)
	err := runProcess(ctx, f.options, f.settings, func(ctx context.Context, p *process) error {
		service, err := p.startAll(ctx, true, consent{ask: !request.Decision.Overwrite, decision: request})
		if err == nil {
			response.Tables, err = service.Decide(ctx, request.Decision, request.Target)
		}
		if err == nil && request.Decision.Kind == pb.Decision_KIND_RESYNC {
			_, err = service.CatchUp(ctx)
		}
		return cmp.Or(err, errDone)
	})
	if errors.Is(err, errDone) {
		return response, nil
	}
	return nil, err
}
