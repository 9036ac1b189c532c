package main

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/tailrace/tailrace/integration/testbed"
)

// The stand-in is a process of its own, since it needs cgo and its memory would spoil peakRSS.
var standinBinary = sync.OnceValues(func() (string, error) {
	dir, err := testbed.TempDir("bin")
	if err != nil {
		return "", err
	}
	path := filepath.Join(dir, "snowflake-standin")
	const pkg = "github.com/tailrace/tailrace/integration/cmd/snowflake-standin"
	_, err = testbed.Command{Path: "go", Args: []string{"build", "-ldflags=-w", "-o", path, pkg}}.Run(context.Background())
	return path, err
})

// warehouse is a Snowflake stand-in behind a proxy that times its requests.
type warehouse struct {
	url, timedURL string

	mu       sync.Mutex
	requests []request
}

type request struct {
	start, end time.Time
	upload     bool
}

func startWarehouse(ctx context.Context, t *trial) (*warehouse, error) {
	binary, err := standinBinary()
	if err != nil {
		return nil, err
	}
	process, err := testbed.Command{Path: binary, Args: []string{"--dir", filepath.Join(t.home, "standin")}}.Start()
	if err != nil {
		return nil, err
	}
	t.onClose(func(context.Context) error { process.Kill(); return nil })
	if err := process.WaitForLog(ctx, "snowflake://"); err != nil {
		return nil, err
	}
	w := &warehouse{url: strings.TrimSpace(process.Stdout())}
	address, err := url.Parse(w.url)
	if err != nil {
		return nil, err
	}

	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: address.Host})
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(out http.ResponseWriter, in *http.Request) {
		start := time.Now()
		proxy.ServeHTTP(out, in)
		w.mu.Lock()
		defer w.mu.Unlock()
		w.requests = append(w.requests, request{start, time.Now(), in.Method == http.MethodPut})
	}))
	front := server.Listener.Addr().String()
	// The answer to a PUT statement says where to upload. That must be through the proxy too.
	proxy.ModifyResponse = func(response *http.Response) error {
		defer response.Body.Close()
		body, err := io.ReadAll(response.Body)
		response.Body = io.NopCloser(bytes.NewReader(bytes.ReplaceAll(body, []byte(address.Host), []byte(front))))
		response.Header.Del("Content-Length")
		return err
	}
	server.Start()
	t.onClose(func(context.Context) error { server.Close(); return nil })
	w.timedURL = strings.Replace(w.url, address.Host, front, 1)
	return w, nil
}

// staging returns when the last upload after since ended, or zero, and for how long before then the
// stand-in was answering anything but uploads. Requests that overlap count once.
func (w *warehouse) staging(since time.Time) (staged time.Time, busy time.Duration) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, r := range w.requests {
		if r.upload && r.start.After(since) && r.end.After(staged) {
			staged = r.end
		}
	}
	slices.SortFunc(w.requests, func(a, b request) int { return a.start.Compare(b.start) })
	counted, end := time.Duration(0), staged.Sub(since)
	for _, r := range w.requests {
		if from, to := max(r.start.Sub(since), counted), min(r.end.Sub(since), end); !r.upload && to > from {
			busy, counted = busy+to-from, to
		}
	}
	return staged, busy
}
