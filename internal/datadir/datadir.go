// Package datadir is the folder in which a process keeps what it can afford to lose.
package datadir

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/gofrs/flock"

	"github.com/tailrace/tailrace/internal/fault"
)

// Dir is the path of a data folder, which need not exist yet.
type Dir string

// Subfolder creates a folder that only its user can open, since it may hold rows, and returns its path.
func (d Dir) Subfolder(parts ...string) (string, error) {
	path := filepath.Join(append([]string{string(d)}, parts...)...)
	if err := os.MkdirAll(path, 0o700); err != nil {
		return "", fault.New("cannot create the data folder: %w", err).WithFix("choose a writable one with --data-dir")
	}
	return path, nil
}

// Lock keeps other processes from running an embedded bus in the folder, until unlock is called or the process ends.
func (d Dir) Lock() (unlock func(), err error) {
	path, err := d.Subfolder()
	if err != nil {
		return nil, err
	}
	lock := flock.New(filepath.Join(path, "lock"))
	switch locked, err := lock.TryLock(); {
	case err != nil:
		return nil, fault.New("cannot lock the data folder: %w", err).WithFix("choose a writable one with --data-dir")
	case !locked:
		return nil, fault.New("another Tailrace process is using the data folder %s", path).
			WithFix("stop it, or give this one its own with --data-dir")
	}
	return func() { _ = lock.Unlock() }, nil
}

func (d Dir) addressFile(pipeline string) string {
	return filepath.Join(string(d), pipeline+".address")
}

// Advertise records where a pipeline's control service listens, until withdraw is called.
func (d Dir) Advertise(pipeline, address string) (withdraw func(), err error) {
	if _, err := d.Subfolder(); err != nil {
		return nil, err
	}
	if err := os.WriteFile(d.addressFile(pipeline), []byte(address+"\n"), 0o600); err != nil {
		return nil, fmt.Errorf("writing to the data folder: %w", err)
	}
	return func() { _ = os.Remove(d.addressFile(pipeline)) }, nil
}

// Advertised returns the address last recorded for a pipeline, or "". A killed process leaves a stale one.
func (d Dir) Advertised(pipeline string) string {
	address, _ := os.ReadFile(d.addressFile(pipeline))
	return strings.TrimSpace(string(address))
}
