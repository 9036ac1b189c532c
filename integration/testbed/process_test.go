package testbed_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/tailrace/tailrace/integration/testbed"
)

func shell(script string) testbed.Command {
	return testbed.Command{Path: "sh", Args: []string{"-c", script}}
}

func TestProcessOutputAndExitCode(t *testing.T) {
	t.Parallel()
	command := shell(`echo "$GREETING $SNOWFLAKE_DISABLE_PLATFORM_DETECTION"; echo oops >&2; exit 3`)
	command.Env = []string{"GREETING=hello"}
	p := testbed.Start(t, command)
	p.MustExit(3)
	if p.Stdout() != "hello true\n" || p.Stderr() != "oops\n" {
		t.Errorf("got stdout %q and stderr %q", p.Stdout(), p.Stderr())
	}
	requireError(t, p.WaitForLog(t.Context(), "never printed"), "oops")
}

func TestProcessStopAndKill(t *testing.T) {
	t.Parallel()
	looping := shell(`trap "exit 0" TERM; echo ready; while :; do sleep 0.05; done`)
	stopped, killed := testbed.Start(t, looping), testbed.Start(t, looping)
	stopped.MustLog("ready")
	stopped.MustStop()
	killed.Kill()
	killed.MustExit(-1)
}

func TestPollReportsTheLastComplaint(t *testing.T) {
	t.Parallel()
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	requireError(t, testbed.Poll(ctx, func() error { return errors.New("still behind") }), "still behind")
}

// inChild runs the calling test again in a process of its own. It returns nil in that process.
func inChild(t *testing.T) *testbed.TestProcess {
	if os.Getenv("TESTBED_CHILD") != "" {
		return nil
	}
	return testbed.Start(t, testbed.Command{
		Path: os.Args[0], Args: []string{"-test.run=^" + t.Name() + "$"}, Env: []string{"TESTBED_CHILD=1"},
	})
}

func TestRaceReportFailsTheTest(t *testing.T) {
	t.Parallel()
	child := inChild(t)
	if child == nil {
		testbed.Run(t, shell("echo 'WARNING: DATA RACE' >&2"))
		return
	}
	child.MustExit(1)
	child.MustLog("sh has a data race")
}

func TestNothingOutlivesAKilledProgram(t *testing.T) {
	t.Parallel()
	child := inChild(t)
	if child == nil {
		pg := testbed.NewPostgres(t, testbed.PostgresOptions{})
		fmt.Printf("%d\n%s\nstarted\n", pg.Port, filepath.Dir(pg.DataDir))
		time.Sleep(testbed.Patience)
		return
	}
	child.MustLog("started")
	lines := strings.Split(child.Stdout(), "\n")
	port, err := strconv.Atoi(lines[0])
	testbed.Must(t, err)
	_, err = os.Stat(lines[1])
	testbed.Must(t, err)

	child.Kill()
	testbed.Eventually(t, func() error {
		if _, err := os.Stat(lines[1]); !errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("%s is still there", lines[1])
		}
		return nil
	})
	_, err = net.Dial("tcp", net.JoinHostPort("127.0.0.1", strconv.Itoa(port)))
	requireError(t, err, "connection refused")
}
