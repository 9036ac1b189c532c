package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/config"
	"github.com/tailrace/tailrace/internal/retry"
	"github.com/tailrace/tailrace/internal/terminal"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
	"github.com/tailrace/tailrace/services/capture"
	"github.com/tailrace/tailrace/services/control"
)

const watchInterval = 2 * time.Second

// finder finds the running pipeline.
type finder struct {
	*options
	controlURL string
	// settings is nil if --control is given without a configuration.
	settings *config.Config
}

func (f *finder) addFlag(command *cobra.Command) {
	command.Flags().StringVar(&f.controlURL, "control", "", "`URL` of a control service that runs elsewhere")
	command.PreRunE = func(*cobra.Command, []string) (err error) {
		f.settings, err = f.load()
		if f.controlURL != "" && f.File == "" && f.Source == "" {
			return nil
		}
		return err
	}
}

func (f *finder) find(ctx context.Context) (control.Client, *pb.StatusResponse, error) {
	if f.controlURL == "" {
		return control.Find(ctx, f.settings, f.dir().Advertised(f.settings.Pipeline))
	}
	token := os.Getenv("TAILRACE_TOKEN")
	if f.settings != nil {
		token = cmp.Or(token, f.settings.Control.Token)
	}
	return control.Dial(ctx, f.controlURL, token)
}

func statusCommand(o *options) *cobra.Command {
	f := &finder{options: o}
	var watch bool
	var maxLag time.Duration
	command := &cobra.Command{
		Use:   "status",
		Short: "Show each target's and table's state and lag, and the slot's health",
		Long: "Status asks the running pipeline, or reads the databases if there is none.\n" +
			"It exits 1 on a stopped target, critical WAL or lag over --max-lag.",
		Example: "  tailrace status --max-lag 5m",
		Args:    cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			for ctx := command.Context(); ; {
				status, err := f.status(ctx)
				if err == nil {
					err = printStatus(status, o.json, watch)
				}
				if err != nil || !watch {
					return cmp.Or(err, control.Problems(status, maxLag))
				}
				if retry.Sleep(ctx, watchInterval) != nil {
					return nil //nolint:nilerr // An interrupt is how watching ends.
				}
			}
		},
	}
	f.addFlag(command)
	command.Flags().BoolVar(&watch, "watch", false, "show it again every two seconds")
	command.Flags().DurationVar(&maxLag, "max-lag", 0, "exit 1 if a target is further behind than this `duration`")
	return command
}

func (f *finder) status(ctx context.Context) (*pb.StatusResponse, error) {
	_, status, err := f.find(ctx)
	if !errors.Is(err, control.ErrNotRunning) || f.controlURL != "" {
		return status, err
	}
	// Read in this order, a target that moves meanwhile cannot seem to be behind the slot.
	source := capture.Inspect(ctx, f.settings)
	targets := make([]*pb.TargetReport, len(f.settings.Targets))
	var inspections sync.WaitGroup
	for i, target := range f.settings.Targets {
		inspections.Go(func() { targets[i] = apply.Inspect(ctx, wireTarget(f.settings, target, os.TempDir())) })
	}
	inspections.Wait()
	return control.Summarize(f.settings, source, targets), nil
}

func printStatus(status *pb.StatusResponse, asJSON, watch bool) error {
	if asJSON {
		return terminal.PrintJSON(status)
	}
	text := terminal.FormatStatus(status)
	if watch && term.IsTerminal(int(os.Stdout.Fd())) {
		const clearScreen = "\x1b[H\x1b[2J"
		text = clearScreen + text
	}
	_, err := fmt.Print(text)
	return err
}
