package apply

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"

	"google.golang.org/protobuf/encoding/protodelim"

	"github.com/tailrace/tailrace/internal/event"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// spool keeps the changes that arrive for tables while they are being loaded. It lasts no longer than the load.
type spool struct {
	file   *os.File
	writer *bufio.Writer
}

func newSpool(dir string) (*spool, error) {
	file, err := os.CreateTemp(dir, "spool-")
	if err != nil {
		return nil, fmt.Errorf("making room for the changes that arrive during a load: %w", err)
	}
	// Without a name, the file cannot outlive the process.
	if err := os.Remove(file.Name()); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return &spool{file: file, writer: bufio.NewWriter(file)}, nil
}

// add stores frames of one segment, of which the changes after from count.
func (s *spool) add(frames []*event.Frame, from event.LSN) error {
	events := make([]*pb.Event, 0, len(frames)+1)
	for _, frame := range frames {
		events = append(events, &pb.Event{Body: &pb.Event_Frame{Frame: frame.Frame}})
	}
	for _, e := range append(events, &pb.Event{Body: &pb.Event_Marker{Marker: &pb.Marker{FromLsn: uint64(from)}}}) {
		if _, err := protodelim.MarshalTo(s.writer, e); err != nil {
			return fmt.Errorf("keeping the changes that arrive during a load: %w", err)
		}
	}
	return nil
}

// drain repeats the calls of add.
func (s *spool) drain(add func(frames []*event.Frame, from event.LSN) error) error {
	if err := s.writer.Flush(); err != nil {
		return fmt.Errorf("keeping the changes that arrive during a load: %w", err)
	}
	if _, err := s.file.Seek(0, io.SeekStart); err != nil {
		return err
	}
	reader := bufio.NewReader(s.file)
	var pieces []*pb.Frame
	for {
		var e pb.Event
		if err := (protodelim.UnmarshalOptions{MaxSize: -1}).UnmarshalFrom(reader, &e); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return fmt.Errorf("reading the changes that arrived during a load: %w", err)
		}
		if frame := e.GetFrame(); frame != nil {
			pieces = append(pieces, frame)
			continue
		}
		frames, err := join(pieces)
		if err == nil {
			err = add(frames, event.LSN(e.GetMarker().GetFromLsn()))
		}
		if err != nil {
			return err
		}
		pieces = nil
	}
}

func (s *spool) close() { _ = s.file.Close() }
