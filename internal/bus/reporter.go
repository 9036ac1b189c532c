package bus

import (
	"context"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"
)

// ReportInterval is the longest time between two reports or plans of a running service.
const ReportInterval = time.Second

// Reporter holds a service's report, and announces it every ReportInterval and on demand.
type Reporter[M proto.Message] struct {
	// Abridge, if set before Run, gives what to announce in place of a report that might not fit a message.
	Abridge func(M) M

	bus    *Bus
	topic  Topic
	urgent chan struct{}
	mu     sync.Mutex
	report M
}

// NewReporter returns a reporter that owns report from now on.
func NewReporter[M proto.Message](b *Bus, topic Topic, report M) *Reporter[M] {
	return &Reporter[M]{bus: b, topic: topic, report: report, urgent: make(chan struct{}, 1)}
}

// Update changes the report. Control hears of it with the next announcement.
func (r *Reporter[M]) Update(change func(M)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change(r.report)
}

// Tell changes the report and has it announced at once.
func (r *Reporter[M]) Tell(change func(M)) {
	r.Update(change)
	r.Repeat()
}

func (r *Reporter[M]) announce(change func(M)) {
	r.Update(func(report M) {
		if change(report); r.Abridge != nil && proto.Size(report) > minPayload/2 {
			report = r.Abridge(report)
		}
		_ = r.bus.Announce(r.topic, report) // The next announcement makes up for a failure.
	})
}

// Repeat has the report announced at once.
func (r *Reporter[M]) Repeat() {
	select {
	case r.urgent <- struct{}{}:
	default:
	}
}

// Run announces until ctx ends, and once more after leave has made its last change.
func (r *Reporter[M]) Run(ctx context.Context, leave func(M)) {
	ticker := time.NewTicker(ReportInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
		case <-r.urgent:
		case <-ctx.Done():
			r.announce(leave)
			return
		}
		r.announce(func(M) {})
	}
}
