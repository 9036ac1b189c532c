package testbed

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"sync"
)

var tailraceBinary = sync.OnceValues(func() (string, error) {
	if path := os.Getenv("TAILRACE_BIN"); path != "" {
		return filepath.Abs(path)
	}
	return build("tailrace", "./cmd/tailrace")
})

var natsBinary = sync.OnceValues(func() (string, error) {
	return build("nats-server", "github.com/nats-io/nats-server/v2")
})

// TailraceBinary returns the path of the tailrace binary: the one that TAILRACE_BIN names, or else
// one built on first use, with the race detector if this program has it.
func TailraceBinary() (string, error) { return tailraceBinary() }

// build compiles a command in this program's own mode, so that the two share the build cache.
func build(name, pkg string) (string, error) {
	root, err := repositoryRoot()
	if err != nil {
		return "", err
	}
	dir, err := TempDir("bin")
	if err != nil {
		return "", err
	}
	path := filepath.Join(dir, name)
	args := []string{"build", "-ldflags=-w", "-o", path}
	if RaceEnabled() {
		args = append(args, "-race")
	}
	if _, err := (Command{Path: "go", Args: append(args, pkg), Dir: root}).Run(context.Background()); err != nil {
		return "", fmt.Errorf("building %s: %w", name, err)
	}
	return path, nil
}

// RaceEnabled reports whether this program was built with the race detector.
func RaceEnabled() bool {
	info, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}
