package integration_test

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pglogrepl"

	"github.com/tailrace/tailrace/integration/testbed"
)

// settings is a part of tailrace.yaml. It is written as JSON, which is YAML too.
type settings = map[string]any

// target is a copy that a test can configure and compare with its source.
type target interface {
	settings() settings
	// compare returns an error unless the target holds exactly the source's rows now.
	compare(source *testbed.DB) error
}

type postgresTarget struct {
	*testbed.DB
	t       *testing.T
	options settings
}

func newReplica(t *testing.T, options ...string) *postgresTarget {
	t.Helper()
	return replicaIn(t, testbed.NewTarget(t, options...))
}

func replicaIn(t *testing.T, db *testbed.DB) *postgresTarget {
	return &postgresTarget{DB: db, t: t, options: settings{"url": db.URL()}}
}

func (p *postgresTarget) settings() settings { return settings{"postgres": p.options} }

func (p *postgresTarget) compare(source *testbed.DB) error {
	return testbed.Compare(testbed.Context(p.t), source.Database, p.Database)
}

// pipeline drives the tailrace binary as a user would.
type pipeline struct {
	t       *testing.T
	source  *testbed.DB
	targets map[string]target
	// extra holds further top-level settings.
	extra settings
	// dir is the working directory, which holds the default data folder.
	dir string
}

func newPipeline(t *testing.T, source *testbed.DB, targets map[string]target) *pipeline {
	t.Helper()
	p := &pipeline{t: t, source: source, targets: targets, extra: settings{}}
	p.loseDataFolder()
	return p
}

// loseDataFolder makes later commands start with no disk state.
func (p *pipeline) loseDataFolder() { p.dir = testbed.Tailrace(p.t).Dir }

// useNATS moves the pipeline to a NATS server of its own.
func (p *pipeline) useNATS(maxBytes string) *testbed.NATS {
	server := testbed.NewNATS(p.t, testbed.NATSOptions{})
	p.extra["bus"] = settings{"url": server.URL(), "max_bytes": maxBytes}
	return server
}

func (p *pipeline) slot() string { return "tailrace_" + p.source.Name }

func (p *pipeline) command(args ...string) testbed.Command {
	p.t.Helper()
	targets := settings{}
	for name, target := range p.targets {
		targets[name] = target.settings()
	}
	file := settings{"pipeline": p.source.Name, "source": settings{"url": p.source.URL()}, "targets": targets, "control": settings{"listen": "127.0.0.1:0"}}
	maps.Copy(file, p.extra)
	text, err := json.MarshalIndent(file, "", "  ")
	testbed.Must(p.t, err)
	// Each command has a file of its own, since an earlier one may still be reading.
	command := testbed.Tailrace(p.t, args...)
	path := filepath.Join(command.Dir, "tailrace.yaml")
	testbed.Must(p.t, os.WriteFile(path, text, 0o600))
	command.Args, command.Dir = append(command.Args, "--config", path), p.dir
	return command
}

func (p *pipeline) start(args ...string) *testbed.TestProcess {
	p.t.Helper()
	return testbed.Start(p.t, p.command(args...))
}

type outcome struct {
	LoadedRows int    `json:"loaded_rows"`
	Changes    int    `json:"changes"`
	Position   string `json:"position"`
}

func (p *pipeline) once() (result outcome) {
	p.t.Helper()
	testbed.Must(p.t, json.Unmarshal([]byte(testbed.Run(p.t, p.command("run", "--once", "--json")).Stdout()), &result))
	return result
}

// fails runs a command that must exit with the status and print each of the texts. It returns all that it printed.
func (p *pipeline) fails(status int, args []string, texts ...string) string {
	p.t.Helper()
	process := p.start(args...)
	process.MustExit(status)
	for _, text := range texts {
		if !strings.Contains(process.Stderr(), text) {
			p.t.Fatalf("tailrace %s did not print %q", args, text)
		}
	}
	return process.Stderr()
}

var runOnce = []string{"run", "--once"}

func (p *pipeline) wait() {
	p.t.Helper()
	testbed.Run(p.t, p.command("wait", "--timeout", testbed.Patience.String()))
}

type status struct {
	Running bool
	Source  struct {
		Position   string
		SlotHealth string   `json:"slot_health"`
		LeftOut    []string `json:"left_out"`
	}
	Targets []targetStatus
}

type targetStatus struct {
	Name, State, Error, Position string
	Lag                          *float64
	Changes                      int
	LoadedRows                   int `json:"loaded_rows"`
	Tables                       []struct {
		Name, State string
		LoadedRows  int `json:"loaded_rows"`
	}
}

func (s status) target(name string) targetStatus {
	if i := slices.IndexFunc(s.Targets, func(t targetStatus) bool { return t.Name == name }); i >= 0 {
		return s.Targets[i]
	}
	return targetStatus{}
}

func (p *pipeline) status(args ...string) (result status, exit int) {
	p.t.Helper()
	process := p.start(append([]string{"status", "--json"}, args...)...)
	exit, err := process.Wait(testbed.Context(p.t))
	testbed.Must(p.t, err)
	testbed.Must(p.t, json.Unmarshal([]byte(process.Stdout()), &result))
	return result, exit
}

func (p *pipeline) awaitStopped(name string) (found targetStatus) {
	p.t.Helper()
	testbed.Eventually(p.t, func() error {
		current, _ := p.status()
		if found = current.target(name); !current.Running || found.State != "stopped" {
			return fmt.Errorf("target %s is %+v, want it stopped", name, found)
		}
		return nil
	})
	return found
}

func (p *pipeline) requireEqual() {
	p.t.Helper()
	for name, target := range p.targets {
		if err := target.compare(p.source); err != nil {
			p.t.Fatalf("target %s: %v", name, err)
		}
	}
}

// services are the four services as separate processes.
type services struct {
	*pipeline
	running map[string]*testbed.TestProcess
}

var serviceNames = []string{"capture", "control", "apply-postgres", "apply-snowflake"}

func (p *pipeline) serve(names ...string) *services {
	s := &services{pipeline: p, running: make(map[string]*testbed.TestProcess)}
	for _, name := range names {
		s.running[name] = p.start("serve", name)
	}
	return s
}

// crash ends a service with kill -9 and starts it again.
func (s *services) crash(name string) {
	s.t.Helper()
	if s.running[name].Exited() {
		s.t.Fatalf("%s has exited by itself", name)
	}
	s.running[name].Kill()
	s.running[name] = s.start("serve", name)
}

func (s *services) stop() {
	s.t.Helper()
	for _, process := range s.running {
		process.MustStop()
	}
}

func lsnOf(t *testing.T, db *testbed.DB, sql string, args ...any) pglogrepl.LSN {
	t.Helper()
	position, err := pglogrepl.ParseLSN(testbed.MustValue[string](db, "SELECT ("+sql+")::text", args...))
	testbed.Must(t, err)
	return position
}

func (p *pipeline) head() pglogrepl.LSN { return lsnOf(p.t, p.source, "pg_current_wal_lsn()") }

// slotAt returns a position column of the pipeline's slot.
func (p *pipeline) slotAt(column string) pglogrepl.LSN {
	return lsnOf(p.t, p.source, "SELECT "+column+" FROM pg_replication_slots WHERE slot_name = $1", p.slot())
}

func (p *pipeline) confirmed() pglogrepl.LSN { return p.slotAt("confirmed_flush_lsn") }

func (p *pipeline) awaitSlot(column string, position pglogrepl.LSN) {
	p.t.Helper()
	testbed.Eventually(p.t, func() error {
		if at := p.slotAt(column); at < position {
			return fmt.Errorf("the slot's %s is %s, want at least %s", column, at, position)
		}
		return nil
	})
}

func expect[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s = %v, want %v", what, got, want)
	}
}

func majorVersion(db *testbed.DB) int {
	return testbed.MustValue[int](db, "SELECT current_setting('server_version_num')::int / 10000")
}
