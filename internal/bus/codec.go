package bus

import (
	"errors"
	"fmt"
	"slices"

	"github.com/nats-io/nats.go"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/tailrace/tailrace/internal/fault"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

const (
	// formatVersion is the version of every message. A reader refuses any other.
	formatVersion = "1"
	versionHeader = "Tailrace-Version"
	tableHeader   = "Tailrace-Table"
)

// ErrUnreadable marks a message that is corrupt or has an unknown format.
var ErrUnreadable = errors.New("a message on the bus is unreadable")

// encode may reuse the storage of buffer. Publishing copies a message, so its data can serve as the next buffer.
func encode(subject string, message proto.Message, buffer []byte) (*nats.Msg, error) {
	data, err := proto.MarshalOptions{}.MarshalAppend(buffer[:0], message)
	if err != nil {
		return nil, fmt.Errorf("encoding a message for %s: %w", subject, err)
	}
	return &nats.Msg{Subject: subject, Data: data, Header: nats.Header{versionHeader: {formatVersion}}}, nil
}

// The field numbers that lead to a frame's rows, which are nearly all of the traffic.
var (
	rowsInEvent  = fieldPath(new(pb.Event), "frame", "rows")
	rowsInPacket = fieldPath(new(pb.Packet), "step", "rows", "rows")
)

func fieldPath(message proto.Message, names ...protoreflect.Name) (path []protowire.Number) {
	descriptor := message.ProtoReflect().Descriptor()
	for _, name := range names {
		field := descriptor.Fields().ByName(name)
		path, descriptor = append(path, field.Number()), field.Message()
	}
	return path
}

// decode leaves a frame's rows in data instead of copying them.
func decode(header nats.Header, data []byte, into proto.Message) error {
	if version := header.Get(versionHeader); version != formatVersion {
		return fault.New("%w: it has format version %q, and this Tailrace reads version %s", ErrUnreadable, version, formatVersion).
			WithFix("run the same version of Tailrace in every service, and let nothing else publish to its subjects")
	}
	var rows []byte
	var frame func() *pb.Frame
	switch message := into.(type) {
	case *pb.Event:
		data, rows = cutField(data, rowsInEvent)
		frame = message.GetFrame
	case *pb.Packet:
		data, rows = cutField(data, rowsInPacket)
		frame = func() *pb.Frame { return message.GetStep().GetRows() }
	}
	if err := proto.Unmarshal(data, into); err != nil {
		return fmt.Errorf("%w: %w", ErrUnreadable, err)
	}
	if rows != nil && frame() != nil {
		frame().Rows = rows
	}
	return nil
}

// cutField returns a message without the nested field of bytes that a path leads to, and that field.
// Without such a field it returns the message as it is.
func cutField(message []byte, path []protowire.Number) (rest, field []byte) {
	for at := 0; at < len(message); {
		number, kind, size := protowire.ConsumeField(message[at:])
		if size < 0 {
			break
		}
		if number != path[0] || kind != protowire.BytesType {
			at += size
			continue
		}
		_, _, tagSize := protowire.ConsumeTag(message[at:])
		field, _ = protowire.ConsumeBytes(message[at+tagSize:])
		var shortened []byte
		if len(path) > 1 {
			if shortened, field = cutField(field, path[1:]); field == nil {
				break
			}
			shortened = protowire.AppendBytes(slices.Clip(message[at:at+tagSize]), shortened)
		}
		return slices.Concat(message[:at], shortened, message[at+size:]), slices.Clip(field)
	}
	return message, nil
}
