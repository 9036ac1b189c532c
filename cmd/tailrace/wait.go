package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pglogrepl"
	"github.com/spf13/cobra"

	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/retry"
	"github.com/tailrace/tailrace/internal/terminal"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
	"github.com/tailrace/tailrace/services/control"
)

// startGrace is how long wait looks for a pipeline that may be just starting, or restarting.
const startGrace = 10 * time.Second

func waitCommand(o *options) *cobra.Command {
	f := &finder{options: o}
	var position string
	var timeout time.Duration
	command := &cobra.Command{
		Use:     "wait",
		Short:   "Block until the targets hold all that the source has committed by now",
		Example: "  tailrace wait --timeout 1m",
		Args:    cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			if _, err := pglogrepl.ParseLSN(position); position != "" && err != nil {
				return usageError{fault.New("--lsn %q is not a WAL position", position).WithFix("write it as PostgreSQL does, such as 0/16B3748")}
			}
			reached, err := f.wait(command.Context(), position, timeout)
			if err != nil {
				return err
			}
			if o.json {
				return terminal.PrintJSON(reached)
			}
			_, err = fmt.Printf("All targets hold %s.\n", reached.Position)
			return err
		},
	}
	f.addFlag(command)
	command.Flags().StringVar(&position, "lsn", "", "wait for this WAL `position` instead")
	command.Flags().DurationVar(&timeout, "timeout", 0, "give up after this `duration` (default: never)")
	return command
}

func (f *finder) wait(ctx context.Context, position string, timeout time.Duration) (*pb.WaitResponse, error) {
	limited := ctx
	if timeout > 0 {
		var cancel context.CancelFunc
		limited, cancel = context.WithTimeout(ctx, timeout)
		defer cancel()
	}
	for seenAt := time.Now(); ; {
		client, status, err := f.find(ctx)
		switch {
		case err != nil && (!errors.Is(err, control.ErrNotRunning) || time.Since(seenAt) > startGrace || limited.Err() != nil):
			return nil, err
		case limited.Err() != nil:
			return nil, errors.Join(fmt.Errorf("the targets have not caught up after %s", timeout), control.Problems(status, 0))
		case err == nil:
			reached, err := client.Wait(limited, &pb.WaitRequest{Position: position})
			if refusal := control.Refusal(err); refusal != nil {
				return nil, refusal
			}
			if err == nil {
				return reached, nil
			}
			seenAt = time.Now()
		}
		if err := retry.Sleep(ctx, 100*time.Millisecond); err != nil {
			return nil, err
		}
	}
}
