package capture

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/tailrace/tailrace/internal/bus"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/watch"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

const (
	// firstLoadPatience is how long a first load waits for the other targets that control expects to need one.
	firstLoadPatience = 10 * time.Second
	// reloadPatience lets targets that notice the same change share its load.
	reloadPatience = 100 * time.Millisecond
	// stuckTargetPatience is how long a target that takes no rows may hold up the others. It resumes on its own later.
	stuckTargetPatience = time.Minute
)

// loadGroups lets targets that ask for the same tables at about the same time share one read.
type loadGroups struct {
	mu      sync.Mutex
	forming []*loadGroup
	// asking counts the requests of each target that are being served, and joined is set whenever one comes.
	asking map[string]int
	joined watch.Value[struct{}]
	// creatingSlot is held while a snapshot is taken, since the first one creates the slot.
	creatingSlot sync.Mutex
}

type loadGroup struct {
	// request names no target.
	request *pb.LoadRequest
	targets []string

	// mu keeps the pieces of a frame together.
	mu      sync.Mutex
	senders []*bus.Sender

	done chan struct{}
	err  error
}

// errLoadAbandoned means that every target of a load has gone.
var errLoadAbandoned = fault.Transient(errors.New("the target broke off the load"))

func (s *session) serveLoad(ctx context.Context, request *pb.LoadRequest, sender *bus.Sender) error {
	if err := s.awaitDeployment(ctx); err != nil {
		return err
	}
	defer s.loads.leave(request.Target)
	group, leads := s.loads.join(request, sender)
	if leads {
		s.gather(group)
		group.err = s.load(s.lifetime, group)
		close(group.done)
	}
	<-group.done
	if group.err == nil && !slices.Contains(group.senders, sender) {
		return errLoadAbandoned
	}
	return group.err
}

func (l *loadGroups) join(request *pb.LoadRequest, sender *bus.Sender) (group *loadGroup, leads bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	target := request.Target
	request.Target = ""
	i := slices.IndexFunc(l.forming, func(g *loadGroup) bool { return proto.Equal(g.request, request) })
	if leads = i < 0; leads {
		i = len(l.forming)
		l.forming = append(l.forming, &loadGroup{request: request, done: make(chan struct{})})
	}
	group = l.forming[i]
	group.targets, group.senders = append(group.targets, target), append(group.senders, sender)
	if l.asking == nil {
		l.asking = make(map[string]int)
	}
	l.asking[target]++
	l.joined.Set(struct{}{})
	return group, leads
}

func (l *loadGroups) leave(target string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.asking[target]--
}

// gather waits for the targets that are likely to join a group, and then closes it to others.
func (s *session) gather(group *loadGroup) {
	started := time.Now()
	for {
		plan, replanned := s.plan.Get()
		_, joined := s.loads.joined.Get()
		s.loads.mu.Lock()
		expected, patience := plan.UnloadedTargets, firstLoadPatience
		if !slices.Contains(expected, group.targets[0]) {
			expected, patience = nil, reloadPatience
			for _, grant := range plan.Grants {
				expected = append(expected, grant.Target)
			}
		}
		// A target that has asked for something else will not come.
		missing := slices.ContainsFunc(expected, func(target string) bool { return s.loads.asking[target] == 0 })
		left := patience - time.Since(started)
		if !missing || left <= 0 || s.lifetime.Err() != nil {
			s.loads.forming = slices.DeleteFunc(s.loads.forming, func(g *loadGroup) bool { return g == group })
			s.loads.mu.Unlock()
			return
		}
		s.loads.mu.Unlock()
		select {
		case <-joined:
		case <-replanned:
		case <-time.After(left):
		case <-s.lifetime.Done():
		}
	}
}

// send sends packets to every target of the group that is still there.
func (g *loadGroup) send(ctx context.Context, packets ...*pb.Packet) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, packet := range packets {
		shared := len(g.senders) > 1
		g.senders = slices.DeleteFunc(g.senders, func(sender *bus.Sender) bool {
			ctx := ctx
			if shared {
				var cancel context.CancelFunc
				ctx, cancel = context.WithTimeout(ctx, stuckTargetPatience)
				defer cancel()
			}
			return sender.Send(ctx, packet) != nil
		})
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if len(g.senders) == 0 {
		return errLoadAbandoned
	}
	return nil
}
