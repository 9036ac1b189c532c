package capture

import (
	"context"
	"errors"
	"fmt"
	"math"

	"github.com/tailrace/tailrace/internal/bus"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/postgres"
)

const (
	// backlogThreshold is the WAL backlog above which SQL chunks pay for their set-up.
	backlogThreshold = 8 << 20
	// maxReread bounds the WAL that a chunk decodes again before it gets to anything new.
	maxReread = 1 << 30

	never = event.LSN(math.MaxUint64)
)

// errNoCopy means that the server cannot give a temporary copy of the slot.
var errNoCopy = errors.New("no copy of the slot can be made")

// feed reads the source's changes into an assembler, in two gears.
//
// Near the head it streams from a walsender, which delivers at once but sends each message on its own.
// A backlog it reads several times faster in chunks, through SQL.
type feed struct {
	*session
	assembler *assembler
	// replay is set for a feed that serves one target from a copy of the slot, and confirms nothing.
	replay bool
	// borrows lets a replay stream from the slot itself, which nothing else may then be reading.
	borrows bool
	// stop returns the position at which to stop.
	stop func() event.LSN
	// chunksFailedAt is the head at the time when chunks last failed. They are not tried again before it.
	chunksFailedAt event.LSN
}

func (s *session) newFeed(from event.LSN, stop func() event.LSN, emit func([]bus.Addressed) error) *feed {
	return &feed{session: s, stop: stop, assembler: newAssembler(s.deployment.Load(), from, s.encoding(), s, emit)}
}

// run reads until a group has closed at or past the stop position.
func (f *feed) run(ctx context.Context) error {
	for f.assembler.closed < f.stop() {
		var err error
		if f.prefersChunks() {
			err = f.readChunks(ctx)
			if !f.assembler.inTransaction && (errors.Is(err, errNoCopy) || postgres.HasCode(err, codeLimitExceeded, codeDiskFull)) {
				f.log.Info("streaming the backlog, since it cannot be read in chunks", "reason", err)
				f.chunksFailedAt, err = f.wal.Load().head, nil
			}
		} else {
			err = f.stream(ctx)
		}
		if f.assembler.encoding == event.Binary && (errors.Is(err, errNeedsText) || postgres.HasCode(err, codeUndefinedFunction)) {
			f.textOnly.Store(true)
			return fault.Transient(errNeedsText)
		}
		if err != nil {
			return postgres.Classify(err)
		}
	}
	return nil
}

func (f *feed) prefersChunks() bool {
	wal := f.wal.Load()
	return f.source.version >= 12 && f.assembler.reached >= f.chunksFailedAt &&
		worthChunks(event.LSN(wal.slot.GetRestartLsn()), f.assembler.reached, min(wal.head, f.stop()))
}

// worthChunks reports whether the backlog from position to goal is worth a change of gear,
// which decodes everything from restart again.
func worthChunks(restart, position, goal event.LSN) bool {
	if goal <= position {
		return false
	}
	backlog, reread := goal-position, position-min(restart, position)
	return backlog >= backlogThreshold && backlog >= reread/2 && reread <= maxReread
}

// pluginOptions returns pgoutput's options as names and values in turn.
func (f *feed) pluginOptions() []string {
	options := []string{"proto_version", "1", "publication_names", postgres.QuoteIdentifier(f.settings.Source.Publication)}
	if f.assembler.encoding == event.Binary {
		options = append(options, "binary", "true")
	}
	return options
}

// copySlotSQL makes a temporary copy of the slot, which lasts until the connection's end or first error.
func (f *feed) copySlotSQL(name string) string {
	return fmt.Sprintf("SELECT lsn::text FROM pg_copy_logical_replication_slot(%s, %s, true)",
		postgres.QuoteLiteral(f.settings.Slot()), postgres.QuoteLiteral(name))
}

// checkCopy judges the outcome of copySlotSQL. A slot that is past a position skips the changes in between in silence.
func (f *feed) checkCopy(confirmed string, err error) error {
	if postgres.HasCode(err, codeLimitExceeded, codeUndefinedFunction) {
		return fmt.Errorf("%w: %s", errNoCopy, err.Error())
	}
	if err != nil {
		return fmt.Errorf("copying the slot: %w", err)
	}
	var position event.LSN
	if err := position.Scan(confirmed); err != nil {
		return err
	}
	return f.checkSlotBehind(position)
}

func (f *feed) checkSlotBehind(confirmed event.LSN) error {
	if confirmed > f.assembler.reached {
		return fault.Transient(fmt.Errorf("the slot is at %s, past the position %s from which changes are needed", confirmed, f.assembler.reached))
	}
	return nil
}
