package apply

import (
	"context"
	"encoding/binary"
	"fmt"
	"hash/maphash"
	"iter"
	"slices"

	"github.com/tailrace/tailrace/internal/bus"
	"github.com/tailrace/tailrace/internal/event"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// The source does not send a TOASTed value that an update left alone. Where the target has never had the row,
// because it was not loaded or has just moved into a row filter, the value is read from the source as it is now.
// If it has changed since, the stream will bring that change too. If the row has moved, the value read may be another
// row's, so a move in such a table always reads again. A row that the source no longer has is left out.

const maxRecentKeys = 1 << 20

// recentKeys remembers the rows that have been written whole, until the target can be asked about them.
type recentKeys struct {
	seed           maphash.Seed
	current, older map[uint64]bool
}

func (r *recentKeys) hash(table *event.Table, key []byte) uint64 {
	if r.seed == (maphash.Seed{}) {
		r.seed = maphash.MakeSeed()
	}
	return maphash.Bytes(r.seed, key) + uint64(table.Id)
}

func (r *recentKeys) add(hash uint64) {
	if r.current == nil {
		r.current = make(map[uint64]bool)
	}
	if len(r.current) < maxRecentKeys {
		r.current[hash] = true
	}
}

func (r *recentKeys) has(hash uint64) bool { return r.current[hash] || r.older[hash] }

// age is called when a commit is handed to the writer, which has then finished the one before.
func (r *recentKeys) age() { r.older, r.current = r.current, nil }

// need is a change whose unchanged values the target may lack.
type need struct {
	stamp event.Stamp
	key   event.Row
	// unlessHeld says that the target's row would do.
	unlessHeld bool
}

func (b *batcher) findNeeds(table *event.Table, frame *event.Frame, span event.Span) (needs []need) {
	if len(table.Key) == 0 {
		return nil
	}
	sparse := table.GetPolicy().GetSparse()
	var values []event.Value
	var key, oldKey []byte
	keyOf := func(dst []byte, row event.Row) []byte {
		values = row.Values(values)
		return event.AppendKey(dst[:0], table, values)
	}
	for cursor := frame.ChangesIn(span); cursor.Next(); {
		if cursor.New == nil || !cursor.Partial && !sparse {
			continue
		}
		key = keyOf(key, cursor.New)
		arrives := cursor.Operation == event.Insert
		if cursor.Old != nil && (sparse || table.Filter != "") {
			oldKey = keyOf(oldKey, cursor.Old)
			arrives = !slices.Equal(key, oldKey)
		}
		hash := b.recent.hash(table, key)
		if cursor.Partial && (arrives || sparse && !b.recent.has(hash)) {
			needs = append(needs, need{cursor.Stamp, slices.Clone(key), !arrives})
		}
		if sparse {
			b.recent.add(hash)
		}
	}
	return needs
}

func keyFrame(needs []need, encoding event.Encoding) *pb.Frame {
	frame := &pb.Frame{Encoding: encoding}
	for _, n := range needs {
		frame.Rows = append(frame.Rows, n.key...)
	}
	return frame
}

// addFetching adds a frame's changes, first giving them the values that the target cannot supply.
func (b *batcher) addFetching(ctx context.Context, table *event.Table, frame *event.Frame, span event.Span) error {
	needs := b.findNeeds(table, frame, span)
	if slices.ContainsFunc(needs, func(n need) bool { return n.unlessHeld }) {
		keys, err := event.DecodeFrame(keyFrame(needs, frame.Encoding))
		if err != nil {
			return err
		}
		held, err := b.writer.Holds(ctx, table, keys)
		if err != nil {
			return err
		}
		i := -1
		needs = slices.DeleteFunc(needs, func(n need) bool { i++; return n.unlessHeld && held[i] })
	}
	if len(needs) == 0 {
		return b.addWhole(ctx, table, frame, span)
	}

	next, stop := iter.Pull2(b.fetch(ctx, table, keyFrame(needs, frame.Encoding)))
	defer stop()
	fetched, err, more := next()
	builder := event.Builder{TableID: frame.TableId, Layout: frame.Layout, Encoding: frame.Encoding}
	var values []event.Value
	index := 0
	for cursor := frame.ChangesIn(span); err == nil && cursor.Next(); {
		change := cursor.Change
		if index < len(needs) && needs[index].stamp == change.Stamp {
			if more && int(binary.BigEndian.Uint32(fetched[0].Data)) == index {
				values = change.New.Values(values)
				for i := range values {
					if values[i].Kind == event.Unchanged {
						values[i] = fetched[1+i]
					}
				}
				change.New, change.Partial = event.AppendRow(nil, values...), false
				fetched, err, more = next()
			}
			if index++; change.Partial && change.Operation == event.Insert {
				continue
			}
		}
		if builder.Add(&change); builder.Full() && err == nil {
			err = b.addBuilt(ctx, table, &builder)
		}
	}
	if err != nil || builder.Empty() {
		return err
	}
	return b.addBuilt(ctx, table, &builder)
}

func (b *batcher) addBuilt(ctx context.Context, table *event.Table, builder *event.Builder) error {
	frame, err := event.DecodeFrame(builder.Take())
	if err != nil {
		return err
	}
	return b.addWhole(ctx, table, frame, event.After(0))
}

// fetch yields the source's present rows for some keys, each with the index of its key first.
func (s *session) fetch(ctx context.Context, table *event.Table, keys *pb.Frame) iter.Seq2[[]event.Value, error] {
	return func(yield func([]event.Value, error) bool) {
		var joiner event.Joiner
		for packet, err := range s.Bus.Ask(ctx, bus.FetchRequests, &pb.FetchRequest{Table: table, Keys: keys}) {
			var frame *event.Frame
			if err == nil && packet.GetRows() != nil {
				frame, err = joiner.Add(packet.GetRows())
			}
			if err != nil {
				yield(nil, fmt.Errorf("reading TOASTed values of table %s from the source: %w", event.NameOf(table), err))
				return
			}
			if frame == nil {
				continue
			}
			for row := range frame.LoadRows() {
				values := row.Values(nil)
				if len(values) != 1+len(table.Columns) || len(values[0].Data) != 4 {
					yield(nil, fmt.Errorf("%w: a fetched row does not fit its table", bus.ErrUnreadable))
					return
				}
				if !yield(values, nil) {
					return
				}
			}
		}
	}
}
