package apply

import (
	"time"

	"github.com/tailrace/tailrace/internal/event"
)

const (
	// idleInterval is how often a position is stored while no change arrives. Until then the slot cannot pass it.
	idleInterval = 5 * time.Second
	// syncInterval is how often a target that is kept busy waits for its disk. Only then is anything acked.
	syncInterval = 500 * time.Millisecond
	// maxGathered bounds what a target gathers for the sake of freshness, and so the disk that it spools to.
	maxGathered = 2 << 30
)

// cadence decides when to commit.
type cadence struct {
	freshness time.Duration

	// committedAt is when a commit was last handed to the writer.
	committedAt time.Time
	// gathered is the size of the changes since then, of which the first came at gatheredAt.
	gathered   int
	gatheredAt time.Time
	// synced and syncedAt describe the last commit that was not lazy, and unsynced says that lazy ones have followed.
	synced   event.LSN
	syncedAt time.Time
	unsynced bool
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
	return c.eager || c.synced < flush && flush <= position
}

// due returns when a commit at position is due.
func (c *cadence) due(position, flush event.LSN) time.Time {
	switch {
	case c.urgent(position, flush) || c.gathered >= maxGathered:
		return time.Time{}
	case c.gathered > 0:
		return c.gatheredAt.Add(c.freshness)
	case c.unsynced:
		return c.syncedAt.Add(syncInterval)
	default:
		return c.committedAt.Add(idleInterval)
	}
}

// lazy reports whether a commit that is due can do without waiting for the disk.
func (c *cadence) lazy(position, flush event.LSN, now time.Time) bool {
	return c.freshness == 0 && !c.urgent(position, flush) && now.Sub(c.syncedAt) < syncInterval
}

func (c *cadence) commit(position event.LSN, lazy bool, now time.Time) {
	c.committedAt, c.gathered, c.eager, c.unsynced = now, 0, false, lazy
	if !lazy {
		c.synced, c.syncedAt = position, now
	}
}
