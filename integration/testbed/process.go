package testbed

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"
)

// Command describes a process to start.
type Command struct {
	Path string
	Args []string
	// Env adds NAME=value pairs to this program's environment, from which libpq's variables are removed.
	Env   []string
	Dir   string
	Stdin io.Reader
	// Attached sends the output to this program's own, a terminal included, instead of capturing it.
	Attached bool

	user *syscall.Credential
	// orphanSignal ends the process if this program dies first. The default is SIGKILL.
	orphanSignal syscall.Signal
}

// Process is a started [Command]. It has a session of its own, so Ctrl-C does not reach it.
type Process struct {
	cmd            *exec.Cmd
	stdout, stderr syncBuffer
	done           chan struct{}
}

// Start starts the command.
func (c Command) Start() (*Process, error) {
	w, err := openWorkspace()
	if err != nil {
		return nil, err
	}
	p := &Process{cmd: exec.Command(c.Path, c.Args...), done: make(chan struct{})}
	p.cmd.Dir = c.Dir
	inherited := slices.DeleteFunc(p.cmd.Environ(), func(v string) bool { return strings.HasPrefix(v, "PG") })
	p.cmd.Env = slices.Concat(inherited, []string{
		"SNOWFLAKE_DISABLE_PLATFORM_DETECTION=true", // or the driver probes cloud metadata addresses
		"GORACE=atexit_sleep_ms=0",
	}, c.Env)
	p.cmd.Stdin, p.cmd.Stdout, p.cmd.Stderr = c.Stdin, &p.stdout, &p.stderr
	if c.Attached {
		p.cmd.Stdout, p.cmd.Stderr = os.Stdout, os.Stderr
	}
	p.cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Credential: c.user}
	p.cmd.WaitDelay = 5 * time.Second // for children that outlive it and hold its output open
	if err := p.cmd.Start(); err != nil {
		return nil, err
	}
	forget, err := w.watch(p.PID(), cmp.Or(c.orphanSignal, syscall.SIGKILL))
	go func() {
		_ = p.cmd.Wait() // the outcome is in ProcessState
		forget()
		close(p.done)
	}()
	if err != nil {
		p.Kill()
		return nil, err
	}
	return p, nil
}

// Run runs the command to its end and returns its standard output. Any exit status but 0 is an error.
func (c Command) Run(ctx context.Context) (string, error) {
	p, err := c.Start()
	if err != nil {
		return "", err
	}
	defer p.Kill()
	err = p.WaitForSuccess(ctx)
	return p.Stdout(), err
}

// PID returns the process ID.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Stdout returns the standard output so far.
func (p *Process) Stdout() string { return p.stdout.String() }

// Stderr returns the standard error so far.
func (p *Process) Stderr() string { return p.stderr.String() }

// Done is closed once the process has ended and all its output is captured.
func (p *Process) Done() <-chan struct{} { return p.done }

// Exited reports whether the process has ended.
func (p *Process) Exited() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

// State waits for the process to end and returns its status and resource use.
func (p *Process) State() *os.ProcessState {
	<-p.done
	return p.cmd.ProcessState
}

// Signal sends a signal. It fails if the process has ended.
func (p *Process) Signal(signal os.Signal) error { return p.cmd.Process.Signal(signal) }

// Kill is kill -9, and waits for the process to go. It does nothing to one that has ended.
func (p *Process) Kill() {
	_ = p.cmd.Process.Kill()
	<-p.done
}

// Wait waits for the process to end and returns its exit code, or -1 if a signal ended it.
func (p *Process) Wait(ctx context.Context) (int, error) {
	select {
	case <-p.done:
		return p.cmd.ProcessState.ExitCode(), nil
	case <-ctx.Done():
		return 0, fmt.Errorf("waiting for %s to end: %w", p.name(), ctx.Err())
	}
}

// WaitForSuccess is Wait, but any exit status other than 0 is an error that holds the output.
func (p *Process) WaitForSuccess(ctx context.Context) error {
	code, err := p.Wait(ctx)
	if err == nil && code != 0 {
		return errors.New(p.Report())
	}
	return err
}

// WaitForLog waits until the standard output or error holds text. It fails if the process ends first.
func (p *Process) WaitForLog(ctx context.Context, text string) error {
	return p.waitUntil(ctx, fmt.Sprintf("print %q", text), func() bool {
		return p.stderr.contains(text) || p.stdout.contains(text)
	})
}

func (p *Process) waitUntil(ctx context.Context, goal string, reached func() bool) error {
	for {
		exited := p.Exited() // read first, so that the last output counts
		switch {
		case reached():
			return nil
		case exited:
			return fmt.Errorf("%s ended before it could %s\n%s", p.name(), goal, p.Report())
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("waiting for %s to %s: %w", p.name(), goal, ctx.Err())
		case <-time.After(10 * time.Millisecond):
		}
	}
}

// Report describes the process and the end of its output, for a failure message.
func (p *Process) Report() string {
	state := "running"
	if p.Exited() {
		state = p.cmd.ProcessState.String()
	}
	report := fmt.Sprintf("%s %s: %s", p.name(), strings.Join(p.cmd.Args[1:], " "), state)
	if out := p.Stdout(); out != "" {
		report += "\n--- stdout\n" + tail(out)
	}
	if out := p.Stderr(); out != "" {
		report += "\n--- stderr\n" + tail(out)
	}
	return report
}

// RaceReport returns the output from the race detector's first report on, or "" if it made none.
func (p *Process) RaceReport() string {
	out := p.Stderr()
	if start := strings.Index(out, "WARNING: DATA RACE"); start >= 0 {
		return out[start:min(len(out), start+reportLimit)]
	}
	return ""
}

func (p *Process) name() string { return filepath.Base(p.cmd.Path) }

const reportLimit = 32 << 10

func tail(text string) string {
	if len(text) > reportLimit {
		text = "[...]" + text[len(text)-reportLimit:]
	}
	return strings.TrimRight(text, "\n")
}

type syncBuffer struct {
	mu   sync.Mutex
	data []byte
}

func (b *syncBuffer) Write(data []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.data = append(b.data, data...)
	return len(data), nil
}

func (b *syncBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return string(b.data)
}

func (b *syncBuffer) contains(text string) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return bytes.Contains(b.data, []byte(text))
}
