// Package apply is the loop that every kind of target shares: consume, check continuity, batch, fold, write, ack.
// A kind of target supplies only a Writer.
package apply

import (
	"context"
	"crypto/rand"
	"errors"
	"time"

	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/schema"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// StateVersion is the version of the bookkeeping that writers store. A writer refuses a higher one.
const StateVersion = 1

// RunID and RunStartedAt describe the life of this process, for the rows that record who wrote them.
var (
	RunID        = rand.Text()
	RunStartedAt = time.Now()
)

// ErrForeignRows is wrapped by the refusal to load a table that has rows which the pipeline did not write.
var ErrForeignRows = errors.New("holds rows that this pipeline did not write")

// OutdatedError is a target's refusal of a value that the table's definition may have allowed when it was written,
// such as an enum label. If the catalog does not explain it, the table is loaded again.
type OutdatedError struct {
	TableID uint32
	Err     error
}

func (e *OutdatedError) Error() string { return e.Err.Error() }
func (e *OutdatedError) Unwrap() error { return e.Err }

// Writer is one session with a target. The tables that it is given have their names and policies in the target.
//
// Its methods are called one at a time, except that Check, Load and Holds may run beside the others, so they need
// connections of their own. After any error only Close is called, and a new Writer starts again from the stored state.
// Errors that an immediate retry should cure are marked with fault.Transient.
type Writer interface {
	// State reads what the target has stored for the pipeline. It changes nothing and disturbs no other writer.
	State(ctx context.Context) (State, error)

	// Check reports why the tables could not be loaded, changing nothing.
	Check(ctx context.Context, tables []TableLoad) error

	// Prepare creates those of the tables, and of their keys, that the target lacks, without needing a Claim.
	// It returns the statements that it ran, or with dryRun would run.
	Prepare(ctx context.Context, tables []*event.Table, dryRun bool) ([]string, error)

	// Claim makes this the only writer. It creates the bookkeeping if need be, ends or fences any earlier writer,
	// stores the membership, and clears away what earlier sessions left half done, except the shadows in State.
	// It returns the state as it is after that, and durable.
	Claim(ctx context.Context, membership *pb.Membership) (State, error)

	// Load fills a shadow for each table, and drops all other shadows. Readers see nothing of one until an Alteration
	// activates it, which may never happen.
	Load(ctx context.Context, load *Load) error

	// Methods says how each of the target's tables will be written, or why one cannot be.
	Methods(ctx context.Context, tables []*event.Table) ([]Method, error)

	// Holds reports, for each row of key values, whether the table is known to have a live row with that key.
	// Answering false is always right, and costs a read of the source.
	Holds(ctx context.Context, table *event.Table, keys *event.Frame) ([]bool, error)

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
	// Shadows are the loads that can be resumed.
	Shadows []*pb.Shadow
	// Server identifies a PostgreSQL target's database, so that it cannot be the source. It is not stored.
	Server string
}

// Checkpoint is the bookkeeping that commits with the rows.
type Checkpoint struct {
	Position event.LSN
	// CommitTime is that of the last source transaction applied, in microseconds since 1970.
	CommitTime int64
	// Forgotten names the tables whose stored states go, before those of Tables are stored.
	Forgotten []event.Name
	// Tables holds the states that have changed. Each replaces the stored one of the same schema and name.
	Tables []*pb.TableState
	// Lazy allows the commit to become durable only with the next one that is not lazy. It is not acked until then.
	Lazy bool
	// Log is to be added to the target's table of schema changes.
	Log []LogEntry
}

// LogEntry is a schema change that was applied, or a truncate that was left out.
type LogEntry struct {
	Table    event.Name
	Position event.LSN
	schema.Change
}

// Method is how a table's changes are written.
type Method struct {
	// Ordered says that they are replayed one by one.
	Ordered bool
	// Reason is for the user, where the method is not simply the configured one.
	Reason string
}

// TableLoad is a table to be loaded.
type TableLoad struct {
	Table *event.Table
	// Previous describes the table of this name that Tailrace has filled before, if any.
	Previous *event.Table
	// Overwrite allows the load to replace rows that the pipeline did not write.
	// A sparse table needs no such leave: it is loaded without rows, and keeps those that it has.
	Overwrite bool
	// Resume keeps the table's shadow, to be completed.
	Resume bool
}

// Load is the contents of some tables at one position.
type Load struct {
	Tables []TableLoad
	// Stamp holds the snapshot's position and time.
	Stamp event.Stamp
	// Forget lists keys to be removed from resumed shadows before any row is added. Each row has only the key's
	// values, and a frame's encoding may differ from that of the table's rows.
	Forget []*event.Frame
	// Lanes deliver the rows, and must be read concurrently. Each is closed after its last step. A table has one
	// encoding throughout. If the load breaks off, the context is cancelled instead.
	Lanes []<-chan LoadStep
}

// LoadStep has either rows, or the news that a lane's rows since its last such step, all of one table, make a whole.
//
// A writer that stores wholes with their Range, atomically, and lists them in State.Shadows, lets an interrupted
// load resume. It may store several at once. Rows of a whole without a Range are harmless if they are kept, since
// the next resumption forgets them again.
type LoadStep struct {
	TableID uint32
	Rows    *event.Frame
	Range   *pb.PageRange
}

// Alteration changes what a table is, as opposed to some of its rows. schema.Compare says how From and To differ.
//
// Nothing that the source has dropped is destroyed: a table, a column, or the old rows of a recreated table are
// kept under schema.AsideName, while a withheld column stays as it is. Existing rows get the InitialValue of an
// added column. Views and grants survive, unless the table itself is dropped or renamed, and so does all that the
// table's policy retains.
type Alteration struct {
	// From is nil for a table that the pipeline has not filled before, and To for one that the source has dropped.
	From, To *event.Table
	// At is where the stream stands.
	At event.LSN
	// Activate, if set, is the snapshot at which To's shadow was loaded. The shadow's rows become the table's live
	// rows, and those that it lacks count as deleted, unless event.KeepsAbsent says otherwise. A table in append mode may already
	// have later entries: it gets, at the snapshot's position, the entries that lead from its live rows as of that
	// position to the shadow's. A sparse table keeps its rows.
	Activate *event.Stamp
	// Overwrite is that of the TableLoad.
	Overwrite bool
}
