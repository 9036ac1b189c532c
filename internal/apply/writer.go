// Package apply is the loop that every kind of target shares: consume, check continuity, batch, fold, write, ack.
// A kind of target supplies only a Writer.
package apply

import (
	"context"

	"github.com/tailrace/tailrace/internal/event"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// StateVersion is the version of the bookkeeping that writers store. A writer refuses a higher one.
const StateVersion = 1

// Writer is one session with a target.
//
// Its methods are called one at a time, except that Check and Load may run beside Write and Commit, so they need
// connections of their own. After any error only Close is called, and a new Writer starts again from the stored state.
// Errors that an immediate retry should cure are marked with fault.Transient.
type Writer interface {
	// State reads what the target has stored for the pipeline. It changes nothing and disturbs no other writer.
	State(ctx context.Context) (State, error)

	// Check reports why the tables could not be loaded, changing nothing. In particular it refuses to let a load
	// replace rows that Tailrace did not write.
	Check(ctx context.Context, tables []TableLoad) error

	// Claim makes this the only writer. It creates the bookkeeping if need be, ends or fences any earlier writer,
	// stores the membership, and clears away what earlier sessions left half done.
	// It returns the state as it is after that, and durable.
	Claim(ctx context.Context, membership *pb.Membership) (State, error)

	// Load fills a new shadow table for each table, replacing any earlier shadow of it. Readers see nothing of it
	// until a Batch activates it, which may never happen. Shadows need not outlive the session.
	Load(ctx context.Context, load *Load) error

	// Write adds a batch to the open transaction, beginning one if there is none. Batches apply in the order given.
	// The writer must not keep the batch, so that a transaction can be larger than memory.
	Write(ctx context.Context, batch *Batch) error

	// Commit stores the checkpoint atomically and durably with all that was written since the last one, which may
	// be nothing. It fails, changing nothing, if another writer has claimed the target since.
	Commit(ctx context.Context, checkpoint Checkpoint) error

	// Close abandons whatever is not committed.
	Close()
}

// State is what a target remembers of a pipeline.
type State struct {
	// Membership is nil if the target has never been claimed.
	Membership *pb.Membership
	// Checkpoint is the last one committed, with all tables. Its Position is zero before the first.
	// A table that somebody has dropped from the target is left out, so that it is loaded again.
	Checkpoint
	// Server identifies a PostgreSQL target's database, so that it cannot be the source. It is not stored.
	Server string
}

// Checkpoint is the bookkeeping that commits with the rows.
type Checkpoint struct {
	Position event.LSN
	// CommitTime is that of the last source transaction applied, in microseconds since 1970.
	CommitTime int64
	// Tables holds the states that have changed. Each replaces the stored one of the same schema and name.
	Tables []*pb.TableState
}

// TableLoad is a table to be loaded.
type TableLoad struct {
	Table *event.Table
	// Previous describes the table of this name that Tailrace has filled before, if any. Its rows may be replaced.
	Previous *event.Table
}

// Load is the contents of some tables at one position.
type Load struct {
	Tables []TableLoad
	// Stamp holds the snapshot's position and time.
	Stamp event.Stamp
	// Frames delivers the rows, with tables interleaved, and is closed after the last. A table has one encoding
	// throughout. If the load breaks off, the context is cancelled instead.
	Frames <-chan *event.Frame
}
