package terminal

import (
	"encoding/json"
	"os"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"
)

// PrintJSON prints a result as one line. Unlike protobuf's own JSON, it writes counts as numbers and durations as
// seconds, which is what scripts compare.
func PrintJSON(message proto.Message) error {
	return json.NewEncoder(os.Stdout).Encode(plain(message.ProtoReflect()))
}

func plain(message protoreflect.Message) any {
	switch known := message.Interface().(type) {
	case *timestamppb.Timestamp:
		return known.AsTime()
	case *durationpb.Duration:
		return known.AsDuration().Seconds()
	}
	object := make(map[protoreflect.Name]any)
	fields := message.Descriptor().Fields()
	for i := range fields.Len() {
		field := fields.Get(i)
		convert := func(value protoreflect.Value) any {
			if field.Message() != nil {
				return plain(value.Message())
			}
			return value.Interface()
		}
		switch value := message.Get(field); {
		case field.IsList():
			items := make([]any, value.List().Len())
			for j := range items {
				items[j] = convert(value.List().Get(j))
			}
			object[field.Name()] = items
		case field.Message() != nil && !message.Has(field):
			object[field.Name()] = nil
		default:
			object[field.Name()] = convert(value)
		}
	}
	return object
}
