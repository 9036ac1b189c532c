package control

import (
	"context"
	"time"

	"github.com/tailrace/tailrace/internal/bus"
	"github.com/tailrace/tailrace/internal/fault"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

const (
	// claims is where a starting control greets any other. It is apart from the plans, so that no service acts on it.
	claims bus.Topic = "claim"
	// claimPatience is how long a greeting waits for an objection.
	claimPatience = 200 * time.Millisecond
)

func objections(instance string) bus.Topic {
	return bus.Topic("objection." + bus.EscapeToken(instance))
}

var errSecondControl = fault.New("another control service is already running this pipeline on the NATS server in bus.url").
	WithFix("stop that one first, or use tailrace wait to let it catch up; a different pipeline needs another name under pipeline:")

// Claim fails if the pipeline has another control service on the bus, whose plans would contradict this one's.
// Until ctx ends, it then objects to any that starts. An objection that comes late ends Run.
func (s *Service) Claim(ctx context.Context) error {
	instance := s.board.instance
	err := bus.Listen(ctx, s.bus, objections(instance), func(*pb.Plan) { s.contested.Set(true) })
	if err != nil {
		return err
	}
	err = bus.Listen(ctx, s.bus, claims, func(claim *pb.Plan) {
		if claim.ControlInstance != instance && !s.contested.Load() {
			_ = s.bus.Announce(objections(claim.ControlInstance), &pb.Plan{ControlInstance: instance}) // The bus is gone for both.
		}
	})
	if err != nil {
		return err
	}
	if err := s.bus.Announce(claims, &pb.Plan{ControlInstance: instance, Greeting: true}); err != nil {
		return err
	}
	patience, cancel := context.WithTimeout(ctx, claimPatience)
	defer cancel()
	if _, err := s.contested.Await(patience, func(contested bool) bool { return contested }); err == nil {
		return errSecondControl
	}
	return ctx.Err()
}
