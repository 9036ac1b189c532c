package control

import (
	"context"
	"crypto/subtle"
	"errors"
	"net"
	"net/http"
	"net/url"
	"time"

	"connectrpc.com/connect"
	"github.com/jackc/pglogrepl"

	"github.com/tailrace/tailrace/internal/config"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/postgres"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
	"github.com/tailrace/tailrace/proto/tailrace/v1/tailracev1connect"
)

const maxRequestBytes = 64 << 10

// Listen opens the API's address. If that is the default and another pipeline has it, any free loopback port will do.
func Listen(ctx context.Context, settings config.Control) (net.Listener, error) {
	var listen net.ListenConfig
	listener, err := listen.Listen(ctx, "tcp", settings.Listen)
	if err != nil && settings.ListenIsDefault {
		listener, err = listen.Listen(ctx, "tcp", "127.0.0.1:0")
	}
	if err != nil {
		return nil, fault.New("control cannot listen: %w", err).WithFix("choose another address in control.listen")
	}
	return listener, nil
}

// ServeAPI answers on listener until ctx ends, and closes it.
func (s *Service) ServeAPI(ctx context.Context, listener net.Listener) error {
	mux := http.NewServeMux()
	mux.Handle(tailracev1connect.NewControlServiceHandler(api{s}, connect.WithReadMaxBytes(maxRequestBytes)))
	server := &http.Server{Handler: guard(s.settings.Control.Token, mux), ReadHeaderTimeout: 10 * time.Second}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

// guard asks for the token if there is one. Without one the listener is on loopback, where only a web page that has
// pointed its own name at this machine would send a foreign Host.
func guard(token string, next http.Handler) http.Handler {
	return http.NewCrossOriginProtection().Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case token != "" && subtle.ConstantTimeCompare([]byte(r.Header.Get("Authorization")), []byte("Bearer "+token)) != 1:
			http.Error(w, "send control.token as a bearer token", http.StatusUnauthorized)
		case token == "" && !postgres.IsLocal((&url.URL{Host: r.Host}).Hostname()):
			http.Error(w, "use a loopback address, or set control.token", http.StatusForbidden)
		default:
			next.ServeHTTP(w, r)
		}
	}))
}

type api struct{ service *Service }

func (a api) Status(context.Context, *pb.StatusRequest) (*pb.StatusResponse, error) {
	return a.service.Status(), nil
}

func (a api) Wait(ctx context.Context, request *pb.WaitRequest) (*pb.WaitResponse, error) {
	var position event.LSN
	var err error
	if request.Position != "" {
		if position, err = pglogrepl.ParseLSN(request.Position); err != nil {
			return nil, connect.NewError(connect.CodeInvalidArgument, errors.New("write the position as PostgreSQL does, such as 0/16B3748"))
		}
	}
	if position, err = a.service.Wait(ctx, position); ctx.Err() != nil {
		return nil, ctx.Err()
	} else if err != nil {
		return nil, connect.NewError(connect.CodeFailedPrecondition, err)
	}
	return &pb.WaitResponse{Position: position.String()}, nil
}

func (a api) Decide(ctx context.Context, request *pb.DecideRequest) (*pb.DecideResponse, error) {
	if request.Decision.GetKind() == pb.Decision_KIND_UNSPECIFIED {
		return nil, connect.NewError(connect.CodeInvalidArgument, errors.New("the decision needs a kind"))
	}
	tables, err := a.service.Decide(ctx, request.Decision, request.Target)
	if err != nil {
		return nil, connect.NewError(connect.CodeFailedPrecondition, err)
	}
	return &pb.DecideResponse{Tables: tables}, nil
}
