// Package bus is how the services of one pipeline talk over NATS.
//
// Changes travel in a JetStream stream (Publisher, Consumer). Reports and plans are plain messages that repeat
// (Announce, Listen). Loads, replays and other answers travel in pipes (Ask, Serve), which store nothing.
package bus

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"google.golang.org/protobuf/proto"

	"github.com/tailrace/tailrace/internal/config"
	"github.com/tailrace/tailrace/internal/fault"
)

const (
	// minPayload is the largest message that is sent, which is NATS's default limit.
	minPayload = 1 << 20
	ackTimeout = 10 * time.Second
)

// Bus is one connection to NATS on behalf of one pipeline.
type Bus struct {
	conn     *nats.Conn
	js       jetstream.JetStream
	settings config.Bus
	prefix   string
	stream   string
}

// Connect connects to the embedded server if there is one, and to settings.URL otherwise.
// A connection that breaks later is restored for as long as it takes.
func Connect(pipeline string, settings config.Bus, embedded *Embedded) (*Bus, error) {
	options := []nats.Option{
		nats.Name("tailrace " + pipeline),
		nats.MaxReconnects(-1),
		nats.ReconnectWait(500 * time.Millisecond),
		nats.PingInterval(5 * time.Second),
		// What is sent while disconnected would arrive stale.
		nats.ReconnectBufSize(-1),
		nats.ErrorHandler(func(*nats.Conn, *nats.Subscription, error) {}),
	}
	if embedded != nil {
		options = append(options, nats.InProcessServer(embedded.server))
	}
	if settings.CredentialsFile != "" {
		options = append(options, nats.UserCredentials(settings.CredentialsFile))
	}
	conn, err := nats.Connect(settings.URL, options...)
	if err != nil {
		return nil, explainConnect(err)
	}
	if limit := conn.MaxPayload(); limit < minPayload {
		conn.Close()
		return nil, fault.New("the NATS server limits messages to %d bytes", limit).
			WithFix("set max_payload to 1MB or more in its configuration")
	}
	js, err := jetstream.New(conn, jetstream.WithPublishAsyncTimeout(ackTimeout))
	if err != nil {
		conn.Close()
		return nil, fmt.Errorf("opening JetStream: %w", err)
	}
	return &Bus{conn: conn, js: js, settings: settings, prefix: "tailrace." + pipeline + ".", stream: "tailrace_" + pipeline}, nil
}

// explainConnect never repeats the URL, which may hold a password.
func explainConnect(err error) error {
	switch {
	case errors.Is(err, nats.ErrAuthorization):
		return fault.New("the NATS server refused the login").
			WithFix("correct the user and password in bus.url, or bus.credentials_file")
	case errors.As(err, new(*url.Error)):
		return fault.New("bus.url is not a valid URL").
			WithFix("write it as nats://host:4222, percent-encoding special characters in a password")
	default:
		return fault.New("cannot connect to NATS: %w", err).
			WithFix("check the host and port in bus.url, and that nats-server is running with JetStream (-js)")
	}
}

// Close sends what is pending and disconnects.
func (b *Bus) Close() {
	_ = b.conn.FlushTimeout(time.Second)
	b.conn.Close()
}

// MaxBytes is the size at which the stream refuses further messages.
func (b *Bus) MaxBytes() uint64 { return uint64(b.settings.MaxBytes) }

// Announce sends a message to whoever listens on the topic now. It may be lost.
func (b *Bus) Announce(topic Topic, message proto.Message) error {
	msg, err := encode(b.subject(topic), message, nil)
	if err != nil {
		return err
	}
	return lost(b.conn.PublishMsg(msg))
}

// Message is a pointer to a protobuf message M.
type Message[M any] interface {
	*M
	proto.Message
}

// Listen calls handle with each message on the topic, one at a time, until ctx ends. It does not block.
// Unreadable messages are dropped, so a service of another format version counts as absent.
func Listen[M any, P Message[M]](ctx context.Context, b *Bus, topic Topic, handle func(P)) error {
	subscription, err := b.conn.Subscribe(b.subject(topic), func(msg *nats.Msg) {
		if message := P(new(M)); decode(msg.Header, msg.Data, message) == nil {
			handle(message)
		}
	})
	if err != nil {
		return lost(err)
	}
	context.AfterFunc(ctx, func() { _ = subscription.Unsubscribe() })
	return nil
}

// lost marks a failure of NATS as transient: the connection heals by itself.
func lost(err error) error {
	if err == nil {
		return nil
	}
	return fault.Transient(fmt.Errorf("NATS: %w", err))
}
