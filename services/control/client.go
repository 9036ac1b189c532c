package control

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"time"

	"connectrpc.com/connect"

	"github.com/tailrace/tailrace/internal/config"
	"github.com/tailrace/tailrace/internal/fault"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
	"github.com/tailrace/tailrace/proto/tailrace/v1/tailracev1connect"
)

const statusTimeout = 5 * time.Second

// ErrNotRunning means that no control service of the pipeline was found.
var ErrNotRunning = errors.New("the pipeline is not running")

// Client talks to a running control service.
type Client = tailracev1connect.ControlServiceClient

// Dial returns a client of the control service at an address or URL, with its present status.
func Dial(ctx context.Context, address, token string) (Client, *pb.StatusResponse, error) {
	if !strings.Contains(address, "://") {
		address = "http://" + address
	}
	authorize := connect.UnaryInterceptorFunc(func(next connect.UnaryFunc) connect.UnaryFunc {
		return func(ctx context.Context, request connect.AnyRequest) (connect.AnyResponse, error) {
			if token != "" {
				request.Header().Set("Authorization", "Bearer "+token)
			}
			return next(ctx, request)
		}
	})
	client := tailracev1connect.NewControlServiceClient(http.DefaultClient, address, connect.WithInterceptors(authorize))
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	status, err := client.Status(ctx, &pb.StatusRequest{})
	switch {
	case connect.CodeOf(err) == connect.CodeUnauthenticated:
		return nil, nil, fault.New("control at %s refused the token", address).
			WithFix("give the pipeline's control.token in the configuration, or in TAILRACE_TOKEN")
	case err != nil:
		return nil, nil, fault.New("%w at %s: %s", ErrNotRunning, address, err.Error()).WithFix("check the address, and that the pipeline is running")
	}
	return client, status, nil
}

// Find looks for the pipeline's control service where it last advertised itself, then where it is set to listen.
func Find(ctx context.Context, settings *config.Config, advertised string) (Client, *pb.StatusResponse, error) {
	for _, address := range []string{advertised, settings.Control.Listen} {
		if address == "" {
			continue
		}
		client, status, err := Dial(ctx, address, settings.Control.Token)
		// Any pipeline on this machine may have the address by now.
		if err == nil && status.Pipeline == settings.Pipeline && status.Source.GetAddress() == SourceAddress(settings) {
			return client, status, nil
		}
		if err != nil && !errors.Is(err, ErrNotRunning) && !settings.Control.ListenIsDefault {
			return nil, nil, err
		}
	}
	return nil, nil, fault.New("%w", ErrNotRunning).
		WithFix("start it with tailrace run, or say where it runs with --data-dir or --control; tailrace run --once catches up without it")
}

// Refusal returns what the service said in turning a request down, or nil if err is anything else.
func Refusal(err error) error {
	if refusal, ok := errors.AsType[*connect.Error](err); ok && refusal.Code() == connect.CodeFailedPrecondition {
		return errors.New(refusal.Message())
	}
	return nil
}
