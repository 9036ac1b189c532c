// Package testbed runs what Tailrace's tests, benchmarks and demo need: PostgreSQL clusters,
// NATS servers and the tailrace binary, all on loopback, and an exact comparison of two databases.
//
// The core returns errors. Functions that take a [testing.TB], and methods named Must..., fail
// the test instead. Whatever the package starts or writes goes away when the program ends,
// however it ends.
package testbed

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
)

// janitorScript waits for its standard input to close, which the kernel does when this program
// dies. It then signals each process listed in the workspace and removes the workspace.
const janitorScript = `
cat >/dev/null
for file in "$1"/pids/*; do
	[ -f "$file" ] && kill -"$(cat "$file")" "${file##*/}"
done
tries=0
for file in "$1"/pids/*; do
	while [ -f "$file" ] && [ $((tries += 1)) -le 50 ] && kill -0 "${file##*/}"; do sleep 0.1; done
done
rm -rf "$1"
`

// workspace is the temporary folder of this program, with the process that clears it up.
type workspace struct {
	dir      string
	janitor  *exec.Cmd
	lifeline io.Closer
}

var openedWorkspace atomic.Pointer[workspace]

var openWorkspace = sync.OnceValues(func() (*workspace, error) {
	parent := os.TempDir()
	if os.Geteuid() == 0 && !openToAll(parent) {
		parent = "/tmp" // the unprivileged servers must reach their folders
	}
	dir, err := os.MkdirTemp(parent, "tailrace-testbed-")
	if err != nil {
		return nil, err
	}
	w := &workspace{dir: dir, janitor: exec.Command("sh", "-c", janitorScript, "janitor", dir)}
	w.janitor.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if w.lifeline, err = w.janitor.StdinPipe(); err != nil {
		return nil, err
	}
	if err := errors.Join(w.janitor.Start(), os.Chmod(dir, 0o711), os.Mkdir(filepath.Join(dir, "pids"), 0o700)); err != nil {
		return nil, err
	}
	openedWorkspace.Store(w)
	return w, nil
})

// Shutdown ends every process that the package started and removes its files. The same happens
// by itself just after the program ends; Shutdown waits for it. Nothing can be started afterwards.
func Shutdown() {
	if w := openedWorkspace.Swap(nil); w != nil {
		_ = w.lifeline.Close()
		_ = w.janitor.Wait()
	}
}

// TempDir makes a new folder that lasts no longer than the program.
func TempDir(prefix string) (string, error) {
	w, err := openWorkspace()
	if err != nil {
		return "", err
	}
	return os.MkdirTemp(w.dir, prefix+"-")
}

// watch has the janitor send a signal to the process, unless forget is called first.
func (w *workspace) watch(pid int, signal syscall.Signal) (forget func(), err error) {
	file := filepath.Join(w.dir, "pids", strconv.Itoa(pid))
	return func() { _ = os.Remove(file) }, os.WriteFile(file, []byte(strconv.Itoa(int(signal))), 0o600)
}

func openToAll(dir string) bool {
	info, err := os.Stat(dir)
	if err != nil || info.Mode()&0o001 == 0 {
		return false
	}
	return filepath.Dir(dir) == dir || openToAll(filepath.Dir(dir))
}

// repositoryRoot is the nearest folder, from the working directory up, that holds go.work.
var repositoryRoot = sync.OnceValues(func() (string, error) {
	dir, err := os.Getwd()
	if err != nil {
		return "", err
	}
	for ; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.work")); err == nil {
			return dir, nil
		}
	}
	return "", errors.New("no go.work in or above the working directory: run this inside the repository")
})

// TestdataPath returns the absolute path of something in integration/testdata.
func TestdataPath(elements ...string) (string, error) {
	root, err := repositoryRoot()
	return filepath.Join(root, "integration", "testdata", filepath.Join(elements...)), err
}

var portsHandedOut sync.Map

// FreePort returns a loopback port on which nothing listens, and never the same one twice. It lies
// below the ephemeral range, so no outgoing connection takes it while its server is stopped.
func FreePort() (int, error) {
	const first, count = 10000, 22000
	var err error
	for range 100 {
		port := first + rand.IntN(count)
		if _, taken := portsHandedOut.LoadOrStore(port, true); taken {
			continue
		}
		var listener net.Listener
		if listener, err = net.Listen("tcp", loopback(port)); err == nil {
			return port, listener.Close()
		}
	}
	return 0, fmt.Errorf("no free loopback port: %w", err)
}

func loopback(port int) string { return net.JoinHostPort("127.0.0.1", strconv.Itoa(port)) }
