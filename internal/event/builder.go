package event

import (
	"slices"
	"sync"

	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// FrameSize is the size at which a frame is cut, and the most row data that one message carries.
// It leaves ample room for stamps within NATS's default message limit of 1 MiB.
const FrameSize = 256 << 10

// stampSize is an upper bound on the encoded size of a change's operation and stamp.
const stampSize = 31

// Builder collects changes of one table into a frame. Frames that it has handed out stay untouched.
type Builder struct {
	TableID  uint32
	Layout   uint64
	Shape    uint64
	Encoding Encoding
	// PartitionID goes on the next frame alone.
	PartitionID uint32

	frame    *pb.Frame
	previous Stamp
}

// A frame that outgrows smallFrame moves into a full-sized one from fullFrames. Small ones stay small, since
// thousands of tables may each have one.
const smallFrame = FrameSize / 16

var fullFrames = sync.Pool{New: func() any { return &pb.Frame{Rows: make([]byte, 0, FrameSize)} }}

// Recycle lets a Builder reuse the memory of a frame that nothing refers to any more.
func Recycle(frame *pb.Frame) {
	if cap(frame.GetRows()) == FrameSize && !frame.Continued {
		fullFrames.Put(frame)
	}
}

// Add appends a change, copying its rows.
func (b *Builder) Add(change *Change) {
	if b.frame == nil {
		b.frame, b.previous = new(pb.Frame), Stamp{}
	}
	if small := b.frame; len(small.Rows) > smallFrame && cap(small.Rows) < FrameSize {
		full := fullFrames.Get().(*pb.Frame)
		full.Rows, full.Operations = append(full.Rows[:0], small.Rows...), append(full.Operations[:0], small.Operations...)
		full.CommitLsnDeltas = append(full.CommitLsnDeltas[:0], small.CommitLsnDeltas...)
		full.CommitTimeDeltas = append(full.CommitTimeDeltas[:0], small.CommitTimeDeltas...)
		full.Ordinals, b.frame = append(full.Ordinals[:0], small.Ordinals...), full
	}
	op := change.Operation
	if op == Update && change.Old != nil {
		op = updateWithOld
	}
	f := b.frame
	f.Operations = append(f.Operations, byte(op))
	f.CommitLsnDeltas = append(f.CommitLsnDeltas, uint64(change.Commit-b.previous.Commit))
	f.CommitTimeDeltas = append(f.CommitTimeDeltas, change.Time-b.previous.Time)
	f.Ordinals = append(f.Ordinals, change.Ordinal)
	f.Rows = append(append(f.Rows, change.Old...), change.New...)
	b.previous = change.Stamp
}

// Empty reports whether there is nothing to take.
func (b *Builder) Empty() bool { return b.frame == nil }

// Full reports whether the frame should be taken before more is added.
func (b *Builder) Full() bool {
	return b.frame != nil && (len(b.frame.Rows) >= FrameSize-FrameSize/8 || len(b.frame.Operations)*stampSize >= FrameSize)
}

// Take returns the frame built so far and starts another.
func (b *Builder) Take() *pb.Frame {
	frame := b.frame
	frame.TableId, frame.Layout, frame.Shape, frame.Encoding, b.frame = b.TableID, b.Layout, b.Shape, b.Encoding, nil
	frame.PartitionId, b.PartitionID = b.PartitionID, 0
	return frame
}

// Split cuts a frame into pieces that each fit a message. The frame itself becomes the last piece.
func Split(frame *pb.Frame) []*pb.Frame {
	var pieces []*pb.Frame
	for len(frame.Rows) > FrameSize {
		pieces = append(pieces, &pb.Frame{TableId: frame.TableId, Rows: frame.Rows[:FrameSize], Continued: true})
		frame.Rows = frame.Rows[FrameSize:]
	}
	return append(pieces, frame)
}

// Joiner undoes Split.
type Joiner struct{ pieces [][]byte }

// Add takes the next piece. It returns the checked frame after its last piece, and nil before.
func (j *Joiner) Add(piece *pb.Frame) (*Frame, error) {
	if piece.Continued {
		j.pieces = append(j.pieces, piece.Rows)
		return nil, nil //nolint:nilnil // nil is the documented "not yet".
	}
	if len(j.pieces) > 0 {
		piece.Rows, j.pieces = slices.Concat(append(j.pieces, piece.Rows)...), nil
	}
	return DecodeFrame(piece)
}
