package control

import (
	"time"

	"github.com/tailrace/tailrace/internal/bus"
	"github.com/tailrace/tailrace/internal/event"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// lease is how long a process keeps its role without being heard from.
const lease = 3*bus.ReportInterval + bus.ReportInterval/2

// board is all that control knows. It does no I/O and reads no clock, and control stores nothing else:
// after a restart, the services' next reports restore it.
type board struct {
	// instance tells this process from any other control service. It never changes.
	instance string
	slot     string
	// names are the configured targets, sorted.
	names []string
	// newDeployment is the ID to use if the pipeline turns out to be new.
	newDeployment string

	// source and targets hold the last report of the process that has each role. It stays when the process goes.
	source  *heard[*pb.SourceReport]
	targets map[string]*heardTarget
	// sourceKnownAt is when the source was first described.
	sourceKnownAt time.Time
	history       walHistory

	// deployment is set while a target has proved the slot ours, and creating while a new slot is allowed but not seen.
	deployment string
	creating   bool

	// flush is the highest position that somebody has waited for.
	flush event.LSN
	// once makes capture stop at flush, and finishing says that the targets have got there or never will.
	once, finishing bool
}

type report interface {
	GetInstance() string
	GetLeaving() bool
}

type heard[R report] struct {
	report R
	at     time.Time
}

func (h *heard[R]) alive(now time.Time) bool { return !h.report.GetLeaving() && now.Sub(h.at) < lease }

// yields reports whether the role is, or now becomes, that of the process that sent r.
func (h *heard[R]) yields(r R, now time.Time) bool {
	return h.report.GetInstance() == r.GetInstance() || !h.alive(now) && !r.GetLeaving()
}

type heardTarget struct {
	heard[*pb.TargetReport]
	// receivedAt is when it last took in something new from the stream.
	receivedAt time.Time
}

func (b *board) hearSource(r *pb.SourceReport, now time.Time) {
	// A capture that has not got as far as the source is no use in the role.
	if r.Identity == nil && r.Failure == nil || b.source != nil && !b.source.yields(r, now) {
		return
	}
	b.source = &heard[*pb.SourceReport]{r, now}
	if r.Identity != nil {
		b.history.add(event.LSN(r.HeadLsn), time.UnixMicro(r.CheckedAt))
		if b.sourceKnownAt.IsZero() {
			b.sourceKnownAt = now
		}
	}
}

func (b *board) hearTarget(r *pb.TargetReport, now time.Time) {
	previous := b.targets[r.Name]
	if previous != nil && !previous.yields(r, now) {
		return
	}
	next := &heardTarget{heard[*pb.TargetReport]{r, now}, now}
	if previous != nil && previous.report.ReceivedSequence == r.ReceivedSequence && previous.report.Phase == r.Phase {
		next.receivedAt = previous.receivedAt
	}
	b.targets[r.Name] = next
}

// sourceReport and targetReport return nil if nothing has been heard.
func (b *board) sourceReport() *pb.SourceReport {
	if b.source == nil {
		return nil
	}
	return b.source.report
}

func (b *board) targetReport(name string) *pb.TargetReport {
	if target := b.targets[name]; target != nil {
		return target.report
	}
	return nil
}

// stopped reports whether a failure is one that needs a person.
func stopped(failure *pb.Failure) bool { return failure != nil && !failure.Transient }

// checked reports whether a target has read its state and passed its checks.
func checked(r *pb.TargetReport) bool {
	phase := r.GetPhase()
	return r.GetStateKnown() && phase != pb.TargetPhase_TARGET_PHASE_CONNECTING && phase != pb.TargetPhase_TARGET_PHASE_STOPPED
}
