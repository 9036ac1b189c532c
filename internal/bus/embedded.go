package bus

import (
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/tailrace/tailrace/internal/fault"
)

const embeddedStartTimeout = time.Minute

// Embedded is a NATS server inside this process, with no listening port.
type Embedded struct{ server *server.Server }

// StartEmbedded starts a server that keeps a stream of up to maxBytes in dir.
//
// It does not sync each message to disk: appliers notice whatever a crash takes, and have it replayed from the slot.
func StartEmbedded(dir string, maxBytes int64, log *slog.Logger) (*Embedded, error) {
	s, err := server.NewServer(&server.Options{
		ServerName: "tailrace",
		DontListen: true,
		NoSigs:     true,
		JetStream:  true,
		StoreDir:   dir,
		// This is only a reservation. It leaves room for the stream of an earlier, larger setting.
		JetStreamMaxStore:      max(4*maxBytes, 1<<40),
		DisableJetStreamBanner: true,
	})
	if err != nil {
		return nil, fmt.Errorf("starting the embedded NATS server: %w", err)
	}
	logger := &serverLogger{log: log.With("service", "nats")}
	s.SetLoggerV2(logger, false, false, false)
	s.Start()
	if fatal := logger.fatalMessage(); fatal != "" || !s.ReadyForConnections(embeddedStartTimeout) {
		s.Shutdown()
		return nil, fault.New("the embedded NATS server did not start in %s: %s", dir, fatal).
			WithFix("make the folder writable, or remove it (it is only a buffer), or choose another with --data-dir")
	}
	return &Embedded{server: s}, nil
}

// Stop shuts the server down.
func (e *Embedded) Stop() {
	e.server.Shutdown()
	e.server.WaitForShutdown()
}

// serverLogger passes on the server's errors, and keeps the one that it would exit with.
type serverLogger struct {
	log   *slog.Logger
	mu    sync.Mutex
	fatal string
}

func (l *serverLogger) Noticef(string, ...any) {}
func (l *serverLogger) Debugf(string, ...any)  {}
func (l *serverLogger) Tracef(string, ...any)  {}

func (l *serverLogger) Warnf(format string, args ...any) { l.log.Debug(fmt.Sprintf(format, args...)) }

func (l *serverLogger) Errorf(format string, args ...any) { l.log.Warn(fmt.Sprintf(format, args...)) }

func (l *serverLogger) Fatalf(format string, args ...any) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.fatal = fmt.Sprintf(format, args...)
}

func (l *serverLogger) fatalMessage() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.fatal
}
