package testbed

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
)

// superuser is the role that every cluster starts with.
const superuser = "postgres"

// installation is a set of PostgreSQL programs, with a new cluster to copy.
type installation struct {
	bin      string
	user     *syscall.Credential // who runs the servers; nil for this program's own user
	template string
}

var findInstallation = sync.OnceValues(func() (*installation, error) { return install() })

// findTargetInstallation differs when the sources are too old to serve as targets.
var findTargetInstallation = sync.OnceValues(func() (*installation, error) {
	if bin := os.Getenv("TAILRACE_TARGET_PG_BIN"); bin != "" {
		return install("TAILRACE_PG_BIN=" + bin)
	}
	return findInstallation()
})

func install(env ...string) (*installation, error) {
	ctx := context.Background()
	root, err := repositoryRoot()
	if err != nil {
		return nil, err
	}
	bin, err := Command{Path: filepath.Join(root, "scripts", "postgres"), Env: env}.Run(ctx)
	if err != nil {
		return nil, fmt.Errorf("finding PostgreSQL: %w", err)
	}
	in := &installation{bin: strings.TrimSpace(bin)}
	if in.user, err = serverUser(); err != nil {
		return nil, err
	}
	if in.template, err = TempDir("initdb"); err != nil {
		return nil, err
	}
	if err := in.handOver(in.template); err != nil {
		return nil, err
	}
	_, err = in.serverCommand("initdb", "--pgdata", in.template, "--username", superuser,
		"--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync").Run(ctx)
	return in, err
}

// serverUser picks an unprivileged user if this program is root, which PostgreSQL refuses to be.
func serverUser() (*syscall.Credential, error) {
	if os.Geteuid() != 0 {
		return nil, nil
	}
	nobody, err := user.Lookup("nobody")
	if err != nil {
		return nil, fmt.Errorf("finding a user to run PostgreSQL as: %w", err)
	}
	uid, err := strconv.ParseInt(nobody.Uid, 10, 64)
	if err != nil {
		return nil, err
	}
	gid, err := strconv.ParseInt(nobody.Gid, 10, 64)
	return &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}, err
}

func (in *installation) serverCommand(program string, args ...string) Command {
	return Command{
		Path: filepath.Join(in.bin, program), Args: args, Dir: "/", Env: []string{"LC_ALL=C", "TZ=UTC"},
		// SIGQUIT has the server end its children and free its shared memory.
		user: in.user, orphanSignal: syscall.SIGQUIT,
	}
}

// newDataDir copies the template, which is much quicker than initdb.
func (in *installation) newDataDir() (string, error) {
	dir, err := TempDir("postgres")
	if err != nil {
		return "", err
	}
	if err := os.CopyFS(dir, os.DirFS(in.template)); err != nil {
		return "", err
	}
	return dir, in.handOver(dir)
}

// handOver gives a folder and all in it to the user who runs the servers.
func (in *installation) handOver(dir string) error {
	if in.user == nil {
		return nil
	}
	return filepath.WalkDir(dir, func(path string, _ fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		return os.Lchown(path, int(in.user.Uid), int(in.user.Gid))
	})
}
