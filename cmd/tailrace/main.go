// Command tailrace keeps Snowflake and PostgreSQL copies of a PostgreSQL database exact and fresh.
package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"runtime/debug"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/tailrace/tailrace/internal/config"
	"github.com/tailrace/tailrace/internal/datadir"
	"github.com/tailrace/tailrace/internal/terminal"
)

const (
	exitFailed = 1
	exitUsage  = 2

	// Buffers are bounded well below this. Collecting garbage only on the way to it saves much of the collector's work.
	memoryLimit = 360 << 20
	gcPercent   = 400
)

// usageError is a mistake in the command line or the configuration.
type usageError struct{ error }

// options are the flags that every command takes.
type options struct {
	config.Flags
	dataDir string
	json    bool
	verbose bool
	stderr  terminal.Stderr
}

func (o *options) load() (*config.Config, error) {
	settings, err := config.Load(o.Flags)
	if err != nil {
		return nil, usageError{err}
	}
	return settings, nil
}

func (o *options) dir() datadir.Dir { return datadir.Dir(o.dataDir) }

func (o *options) logger() *slog.Logger {
	if o.verbose {
		return o.stderr.Logger(slog.LevelDebug)
	}
	return o.stderr.Logger(slog.LevelInfo)
}

func main() { os.Exit(execute()) }

func execute() int {
	if os.Getenv("GOMEMLIMIT") == "" && os.Getenv("GOGC") == "" {
		debug.SetMemoryLimit(memoryLimit)
		debug.SetGCPercent(gcPercent)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop) // A second signal ends the process at once.

	var o options
	parsed := false
	root := &cobra.Command{
		Use:              "tailrace",
		Short:            "Keep Snowflake and PostgreSQL copies of a PostgreSQL database exact and fresh",
		Example:          "  tailrace run --source postgres://app@db/shop --target postgres://app@replica/shop",
		SilenceErrors:    true,
		SilenceUsage:     true,
		PersistentPreRun: func(*cobra.Command, []string) { parsed = true },
	}
	flags := root.PersistentFlags()
	flags.StringVar(&o.File, "config", "", "configuration `file` (default ./tailrace.yaml)")
	flags.StringVar(&o.Source, "source", "", "`URL` of the source, instead of a file")
	flags.StringArrayVar(&o.Targets, "target", nil, "postgres:// or snowflake:// `URL` of a target; may be repeated")
	flags.StringVar(&o.dataDir, "data-dir", ".tailrace", "`folder` for the embedded bus and temporary files")
	flags.BoolVar(&o.json, "json", false, "print the result as JSON")
	flags.BoolVarP(&o.verbose, "verbose", "v", false, "log more")
	root.AddCommand(runCommand(&o), serveCommand(&o), statusCommand(&o), waitCommand(&o), prepareCommand(&o), resyncCommand(&o), acceptCommand(&o))

	command, err := root.ExecuteContextC(ctx)
	if err == nil {
		return 0
	}
	fmt.Fprintln(os.Stderr, "tailrace:", terminal.Printable(err.Error()))
	if !parsed {
		fmt.Fprintf(os.Stderr, "  fix: see %s --help\n", command.CommandPath())
	}
	if _, usage := errors.AsType[usageError](err); usage || !parsed {
		return exitUsage
	}
	return exitFailed
}
