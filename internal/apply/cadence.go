package apply

import (
	"time"

	"github.com/tailrace/tailrace/internal/event"
)

const (
	// idleInterval is how often a position is stored while no change arrives. Until then the slot cannot pass it.
	idleInterval = 5 * time.Second
	// maxGathered bounds what a target gathers for the sake of freshness, and so the disk that it spools to.
	maxGathered = 2 << 30
)

// cadence decides when to commit.
type cadence struct {
	freshness time.Duration

	// committed and committedAt describe the last commit that was handed to the writer.
	committed   event.LSN
	committedAt time.Time
	// gathered is the size of the changes since then, of which the first came at gatheredAt.
	gathered   int
	gatheredAt time.Time
	// eager makes the next commit due at once.
	eager bool
}

func (c *cadence) gather(size int, now time.Time) {
	if c.gathered == 0 {
		c.gatheredAt = now
	}
	c.gathered += size
}

// urgent reports whether somebody waits for a commit at position, given the position that control wants flushed.
func (c *cadence) urgent(position, flush event.LSN) bool {
	return c.eager || c.committed < flush && flush <= position
}

// due returns when a commit at position is due.
func (c *cadence) due(position, flush event.LSN) time.Time {
	switch {
	case c.urgent(position, flush) || c.gathered >= maxGathered:
		return time.Time{}
	case c.gathered > 0:
		return c.gatheredAt.Add(c.freshness)
	default:
		return c.committedAt.Add(idleInterval)
	}
}

func (c *cadence) commit(position event.LSN, now time.Time) {
	c.committed, c.committedAt, c.gathered, c.eager = position, now, 0, false
}
