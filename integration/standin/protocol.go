package standin

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"
)

const (
	// pollAfter is how long Snowflake holds a request before it tells the driver to poll.
	pollAfter = 45 * time.Second
	// rememberedRequests is how many of a session's requests are answered again, not run again.
	rememberedRequests = 8
)

type object = map[string]any

// execution is one statement. It runs to its end even if the client goes away.
type execution struct {
	requestID string
	queryID   string
	cancel    context.CancelFunc
	done      chan struct{}
	result    *result
	err       error
}

// routes serves the driver's protocol.
func (a *account) routes() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("POST /session/v1/login-request", a.handleLogin)
	mux.HandleFunc("PUT /upload/{ticket}", a.handleUpload)
	for pattern, handle := range map[string]func(*session, http.ResponseWriter, *http.Request){
		"POST /queries/v1/query-request": (*session).handleQuery,
		"POST /queries/v1/abort-request": (*session).handleAbort,
		"GET /queries/{id}/result":       (*session).handleResult,
		"POST /session":                  (*session).handleLogout,
		"POST /session/heartbeat":        (*session).handleHeartbeat,
		"POST /telemetry/send":           (*session).handleTelemetry,
	} {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			token := strings.Trim(strings.TrimPrefix(r.Header.Get("Authorization"), "Snowflake Token="), `"`)
			a.mu.Lock()
			s := a.sessions[token]
			a.mu.Unlock()
			if s == nil {
				replyError(w, errSessionGone)
				return
			}
			handle(s, w, r)
		})
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		defer a.server.work()()
		mux.ServeHTTP(w, r)
	})
}

func send(w http.ResponseWriter, body object) {
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(body) // a client that has gone needs no answer
}

func reply(w http.ResponseWriter, data object) { send(w, object{"success": true, "data": data}) }

func replyError(w http.ResponseWriter, err error) {
	e := asSQLError(err)
	send(w, object{"success": false, "code": fmt.Sprintf("%06d", e.code), "message": e.message, "data": object{"sqlState": e.state()}})
}

func decode(w http.ResponseWriter, r *http.Request, into any) bool {
	err := json.NewDecoder(r.Body).Decode(into)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
	}
	return err == nil
}

func (a *account) handleLogin(w http.ResponseWriter, r *http.Request) {
	var request struct {
		Data struct {
			Authenticator string `json:"AUTHENTICATOR"`
			Token         string `json:"TOKEN"`
			Parameters    object `json:"SESSION_PARAMETERS"`
		} `json:"data"`
	}
	if !decode(w, r, &request) {
		return
	}
	if request.Data.Authenticator != "SNOWFLAKE_JWT" {
		replyError(w, errorf(codeBadLogin, "Incorrect username or password was specified."))
		return
	}
	if verifyJWT(request.Data.Token, &a.server.key.PublicKey) != nil {
		replyError(w, errorf(codeBadJWT, "JWT token is invalid."))
		return
	}
	s, err := a.login(r.URL.Query(), request.Data.Parameters)
	if err != nil {
		replyError(w, err)
		return
	}
	reply(w, object{
		"token": s.token, "masterToken": s.token, "sessionId": s.id,
		"parameters": []object{
			{"name": "TIMEZONE", "value": s.parameters["TIMEZONE"]},
			{"name": "CLIENT_TELEMETRY_ENABLED", "value": s.enabled("CLIENT_TELEMETRY_ENABLED")},
			{"name": "CLIENT_SESSION_KEEP_ALIVE", "value": s.enabled("CLIENT_SESSION_KEEP_ALIVE")},
		},
	})
}

func (s *session) handleQuery(w http.ResponseWriter, r *http.Request) {
	var request struct {
		SQL          string             `json:"sqlText"`
		Bindings     map[string]binding `json:"bindings"`
		Parameters   object             `json:"parameters"`
		Async        bool               `json:"asyncExec"`
		DescribeOnly bool               `json:"describeOnly"`
	}
	if !decode(w, r, &request) {
		return
	}
	delete(request.Parameters, "QUERY_TAG")
	if request.Async || request.DescribeOnly || len(request.Parameters) > 0 {
		replyError(w, errorf(codeUnsupported, "The stand-in runs single statements, synchronously."))
		return
	}
	s.submit(r.URL.Query().Get("requestId"), request.SQL, request.Bindings).await(w, r)
}

// submit starts a statement, unless the same request has already started it.
func (s *session) submit(requestID, sql string, bindings map[string]binding) *execution {
	s.account.mu.Lock()
	defer s.account.mu.Unlock()
	if i := slices.IndexFunc(s.recent, func(e *execution) bool { return e.requestID == requestID }); i >= 0 {
		return s.recent[i]
	}
	ctx, cancel := context.WithCancel(context.Background())
	e := &execution{requestID: requestID, queryID: rand.Text(), cancel: cancel, done: make(chan struct{})}
	s.recent = append(slices.Delete(s.recent, 0, max(0, len(s.recent)+1-rememberedRequests)), e)
	go func() {
		defer close(e.done)
		defer cancel()
		e.result, e.err = s.execute(ctx, sql, bindings)
	}()
	return e
}

func (s *session) find(match func(*execution) bool) *execution {
	s.account.mu.Lock()
	defer s.account.mu.Unlock()
	if i := slices.IndexFunc(s.recent, match); i >= 0 {
		return s.recent[i]
	}
	return nil
}

func (e *execution) await(w http.ResponseWriter, r *http.Request) {
	select {
	case <-r.Context().Done():
	case <-time.After(pollAfter):
		send(w, object{"success": true, "code": "333333", "data": object{
			"queryId": e.queryID, "getResultUrl": "/queries/" + e.queryID + "/result",
		}})
	case <-e.done:
		if e.err != nil {
			replyError(w, e.err)
			return
		}
		data := e.result.describe()
		data["queryId"] = e.queryID
		reply(w, data)
	}
}

func (s *session) handleResult(w http.ResponseWriter, r *http.Request) {
	e := s.find(func(e *execution) bool { return e.queryID == r.PathValue("id") })
	if e == nil {
		http.NotFound(w, r)
		return
	}
	e.await(w, r)
}

func (s *session) handleAbort(w http.ResponseWriter, r *http.Request) {
	var request struct {
		RequestID string `json:"requestId"`
	}
	if !decode(w, r, &request) {
		return
	}
	if e := s.find(func(e *execution) bool { return e.requestID == request.RequestID }); e != nil {
		e.cancel()
	}
	reply(w, nil)
}

func (s *session) handleLogout(w http.ResponseWriter, _ *http.Request) {
	s.close()
	reply(w, nil)
}

func (*session) handleHeartbeat(w http.ResponseWriter, _ *http.Request) { reply(w, nil) }

// handleTelemetry logs the request like a statement, so that tests can see it.
func (s *session) handleTelemetry(w http.ResponseWriter, _ *http.Request) {
	s.account.server.record(Statement{Session: s.id, SQL: "-- telemetry"})
	reply(w, nil)
}
