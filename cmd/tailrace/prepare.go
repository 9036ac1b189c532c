package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/services/capture"
)

func prepareCommand(o *options) *cobra.Command {
	var dryRun bool
	var name string
	command := &cobra.Command{
		Use:     "prepare",
		Short:   "Create the target tables, their types and their keys ahead of a run",
		Long:    "Prepare creates what the targets lack and prints the SQL. It changes nothing in the source.",
		Example: "  tailrace prepare --dry-run --name replica",
		Args:    cobra.NoArgs,
		RunE:    func(command *cobra.Command, _ []string) error { return prepare(command.Context(), o, name, dryRun) },
	}
	command.Flags().BoolVar(&dryRun, "dry-run", false, "only print the SQL")
	command.Flags().StringVar(&name, "name", "", "prepare only this `target`")
	return command
}

func prepare(ctx context.Context, o *options, name string, dryRun bool) error {
	settings, err := o.load()
	if err != nil {
		return err
	}
	targets, err := pickTargets(settings, name)
	if err != nil {
		return err
	}
	tables, err := capture.Tables(ctx, settings)
	if err != nil {
		return err
	}
	results := make(map[string][]string)
	for _, target := range targets {
		statements, err := prepareTarget(ctx, wireTarget(settings, target, os.TempDir()), tables, dryRun)
		if err != nil {
			return fmt.Errorf("target %q: %w", target.Name, err)
		}
		if results[target.Name] = append([]string{}, statements...); o.json {
			continue
		}
		fmt.Printf("-- target %s: %d statements\n", target.Name, len(statements))
		for _, statement := range statements {
			fmt.Println(statement + ";")
		}
	}
	if o.json {
		return json.NewEncoder(os.Stdout).Encode(map[string]map[string][]string{"statements": results})
	}
	return nil
}

func prepareTarget(ctx context.Context, target apply.Target, source []*event.Table, dryRun bool) ([]string, error) {
	tables, err := target.View(source, nil)
	if err != nil {
		return nil, err
	}
	writer, err := target.Connect(ctx)
	if err != nil {
		return nil, err
	}
	defer writer.Close()
	return writer.Prepare(ctx, tables, dryRun)
}
