package main

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/bus"
	"github.com/tailrace/tailrace/internal/config"
	"github.com/tailrace/tailrace/internal/terminal"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
	applypostgres "github.com/tailrace/tailrace/services/apply-postgres"
	applysnowflake "github.com/tailrace/tailrace/services/apply-snowflake"
	"github.com/tailrace/tailrace/services/capture"
	"github.com/tailrace/tailrace/services/control"
)

// process is the services that run in this process. The first to fail ends them all.
type process struct {
	*options
	settings *config.Config
	log      *slog.Logger
	embedded *bus.Embedded
	group    *errgroup.Group
	cleanups []func()
}

// runProcess lets start add services, and runs them until one fails or ctx ends.
func runProcess(ctx context.Context, o *options, settings *config.Config, start func(context.Context, *process) error) error {
	p := &process{options: o, settings: settings, log: o.logger()}
	defer func() {
		for _, cleanup := range slices.Backward(p.cleanups) {
			cleanup()
		}
	}()
	p.group, ctx = errgroup.WithContext(ctx)
	p.group.Go(func() error { return start(ctx, p) })
	return p.group.Wait()
}

func (p *process) embedBus() error {
	unlock, err := p.dir().Lock()
	if err != nil {
		return err
	}
	p.cleanups = append(p.cleanups, unlock)
	dir, err := p.dir().Subfolder("bus")
	if err != nil {
		return err
	}
	if p.embedded, err = bus.StartEmbedded(dir, p.settings.Bus.MaxBytes, p.log); err != nil {
		return err
	}
	p.cleanups = append(p.cleanups, p.embedded.Stop)
	return nil
}

// connect gives a service a connection of its own, so that one's bulk does not delay another's messages.
func (p *process) connect() (*bus.Bus, error) {
	b, err := bus.Connect(p.settings.Pipeline, p.settings.Bus, p.embedded)
	if err == nil {
		p.cleanups = append(p.cleanups, b.Close)
	}
	return b, err
}

func (p *process) startControl(ctx context.Context, once bool) (*control.Service, error) {
	b, err := p.connect()
	if err != nil {
		return nil, err
	}
	log := p.log.With("service", "control")
	service := control.New(b, p.settings, once, log)
	if p.embedded == nil {
		if err := service.Claim(ctx); err != nil {
			return nil, err
		}
	}
	listener, err := control.Listen(ctx, p.settings.Control)
	if err != nil {
		return nil, err
	}
	p.group.Go(func() error { return service.ServeAPI(ctx, listener) })
	withdraw, err := p.dir().Advertise(p.settings.Pipeline, listener.Addr().String())
	if err != nil {
		return nil, err
	}
	p.cleanups = append(p.cleanups, withdraw)
	if !once {
		log.Info("listening", "pipeline", p.settings.Pipeline, "address", listener.Addr())
	}
	p.group.Go(func() error { return service.Run(ctx) })
	p.group.Go(func() error {
		p.stderr.ShowLoads(ctx, service.Status, log)
		return nil
	})
	return service, nil
}

// consent says who agrees to what a run may have to do.
type consent struct {
	// ask lets a person at a terminal be asked. Without it, creating in the source goes ahead and overwriting does not.
	ask bool
	// overwrite lets a first load replace rows that Tailrace did not write.
	overwrite bool
	// decision, if set, is what the process was started for.
	decision *pb.DecideRequest
}

func (p *process) startCapture(ctx context.Context, given consent) error {
	b, err := p.connect()
	if err != nil {
		return err
	}
	log := p.log.With("service", "capture")
	confirm := func(ctx context.Context, what string) error {
		if given.ask && terminal.Interactive() {
			if !terminal.Ask(ctx, "Tailrace will create in the source "+what+".\nGo on?") {
				return errors.New("nothing was created in the source")
			}
			return nil
		}
		log.Info("creating in the source " + what)
		return nil
	}
	p.group.Go(func() error { return capture.Run(ctx, b, p.settings, confirm, log) })
	return nil
}

func (p *process) startAppliers(ctx context.Context, targets []config.Target, given consent) error {
	for _, target := range targets {
		b, err := p.connect()
		if err != nil {
			return err
		}
		spoolDir, err := p.dir().Subfolder("spool", p.settings.Pipeline, target.Name)
		if err != nil {
			return err
		}
		wired := wireTarget(p.settings, target, spoolDir)
		wired.AwaitsDecision = given.decision != nil && cmp.Or(given.decision.Target, target.Name) == target.Name
		wired.ConfirmOverwrite = func(ctx context.Context, refusal error) bool {
			cause, _, _ := strings.Cut(refusal.Error(), "\n")
			return given.overwrite || given.ask && terminal.Interactive() &&
				terminal.Ask(ctx, "In target "+target.Name+", "+cause+".\nReplace the rows of every such table with the source's?")
		}
		p.group.Go(func() error { return apply.Run(ctx, b, wired, p.log.With("service", "apply")) })
	}
	return nil
}

// startAll starts every service, on the embedded bus unless another is configured.
func (p *process) startAll(ctx context.Context, once bool, given consent) (*control.Service, error) {
	if p.settings.Bus.URL == "" {
		if err := p.embedBus(); err != nil {
			return nil, err
		}
	}
	service, err := p.startControl(ctx, once)
	if err == nil {
		err = p.startCapture(ctx, given)
	}
	if err == nil {
		err = p.startAppliers(ctx, p.settings.Targets, given)
	}
	return service, err
}

func wireTarget(settings *config.Config, target config.Target, spoolDir string) apply.Target {
	wired := apply.Target{Target: target, Settings: settings, SpoolDir: spoolDir}
	if target.Postgres != nil {
		wired.Ordered, wired.DropColumnSQL = target.Postgres.Apply == config.Ordered, applypostgres.DropColumnSQL
		wired.Connect = func(ctx context.Context) (apply.Writer, error) {
			return applypostgres.Connect(ctx, settings.Pipeline, target)
		}
		return wired
	}
	wired.Freshness, wired.DropColumnSQL = target.Snowflake.Freshness, applysnowflake.DropColumnSQL
	wired.Connect = func(ctx context.Context) (apply.Writer, error) {
		return applysnowflake.Connect(ctx, settings.Pipeline, target, spoolDir)
	}
	return wired
}
