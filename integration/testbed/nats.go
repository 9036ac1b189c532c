package testbed

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
)

// NATSOptions says how a server differs from nats-server's defaults with JetStream on.
type NATSOptions struct {
	// Config is added to the server's configuration file, as in "max_payload: 64KB".
	Config string
}

// NATS is a nats-server process with JetStream on a loopback port. Its methods must not overlap.
type NATS struct {
	Port int

	dir     string
	process *Process
}

// StartNATS builds nats-server, at the version that Tailrace embeds, and starts it on an empty store.
func StartNATS(ctx context.Context, options NATSOptions) (*NATS, error) {
	var (
		n   NATS
		err error
	)
	if n.Port, err = FreePort(); err != nil {
		return nil, err
	}
	if n.dir, err = TempDir("nats"); err != nil {
		return nil, err
	}
	config := fmt.Sprintf("listen: %q\njetstream { store_dir: %q }\n%s\n", loopback(n.Port), n.StoreDir(), options.Config)
	err = os.WriteFile(n.configFile(), []byte(config), 0o600)
	if err == nil {
		err = n.Start(ctx)
	}
	if err != nil {
		return nil, errors.Join(err, n.Close())
	}
	return &n, nil
}

// URL returns the address for clients.
func (n *NATS) URL() string { return "nats://" + loopback(n.Port) }

// StoreDir returns the folder in which JetStream keeps its data.
func (n *NATS) StoreDir() string { return filepath.Join(n.dir, "store") }

// Log returns the server's log since its last start.
func (n *NATS) Log() string { return n.process.Stderr() }

func (n *NATS) configFile() string { return filepath.Join(n.dir, "nats.conf") }

func (n *NATS) running() bool { return n.process != nil && !n.process.Exited() }

// Start starts a stopped server on its port and store, and waits until it is ready.
func (n *NATS) Start(ctx context.Context) error {
	if n.running() {
		return errors.New("the NATS server is already running")
	}
	binary, err := natsBinary()
	if err != nil {
		return err
	}
	if n.process, err = (Command{Path: binary, Args: []string{"--config", n.configFile()}}).Start(); err != nil {
		return err
	}
	return n.process.WaitForLog(ctx, "Server is ready")
}

// Stop shuts the server down cleanly, if it runs.
func (n *NATS) Stop(ctx context.Context) error {
	if !n.running() {
		return nil
	}
	if err := n.process.Signal(syscall.SIGINT); err != nil {
		return err
	}
	_, err := n.process.Wait(ctx)
	return err
}

// Kill ends the server with kill -9, if it runs.
func (n *NATS) Kill() {
	if n.running() {
		n.process.Kill()
	}
}

// Restart stops the server cleanly and starts it again.
func (n *NATS) Restart(ctx context.Context) error {
	if err := n.Stop(ctx); err != nil {
		return err
	}
	return n.Start(ctx)
}

// Wipe kills the server and empties its store, as a lost disk would. Start brings it back.
func (n *NATS) Wipe() error {
	n.Kill()
	return os.RemoveAll(n.StoreDir())
}

// Close kills the server and removes its files.
func (n *NATS) Close() error {
	n.Kill()
	return os.RemoveAll(n.dir)
}
