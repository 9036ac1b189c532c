package capture

import (
	"context"

	"github.com/tailrace/tailrace/internal/bus"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// restoration records that a deployment's targets were past the end of the source's WAL. It must be remembered:
// new WAL soon covers their position, with another history.
type restoration struct {
	deployment    string
	applied, head event.LSN
}

func (s *session) checkNotRestored() error {
	r := s.restored.Load()
	if r == nil || r.deployment != s.plan.Load().GetDeployment() {
		return nil
	}
	return fault.New("the targets are at %s, past the end of the source's WAL at %s, so the source was restored to an earlier point", r.applied, r.head).
		WithFix("save what only the targets still have; then stop Tailrace, drop the slot %s and, in each target, "+
			"the replicated tables and the schema tailrace, and they are loaded again", s.settings.Slot())
}

// serveBarrierUnlessRestored gives no position that targets would seem to hold only because they are of another history.
func (s *session) serveBarrierUnlessRestored(ctx context.Context, request *pb.BarrierRequest, sender *bus.Sender) error {
	if err := s.checkNotRestored(); err != nil {
		return err
	}
	return s.serveBarrier(ctx, request, sender)
}
