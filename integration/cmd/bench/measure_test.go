package main

import (
	"bytes"
	"io"
	"math/rand/v2"
	"net"
	"testing"
	"time"

	"github.com/tailrace/tailrace/integration/testbed"
)

func at(ms int) time.Time { return time.UnixMilli(int64(ms)) }

func TestStagingLeavesOutStatementsBeforeTheLastUpload(t *testing.T) {
	w := &warehouse{requests: []request{
		{at(10), at(20), false}, // of the first load
		{at(20), at(30), true},
		{at(120), at(140), false}, // overlaps the next
		{at(110), at(130), false},
		{at(150), at(200), true},
		{at(195), at(300), false}, // outlasts the upload
		{at(300), at(400), false},
	}}
	if staged, busy := w.staging(at(100)); !staged.Equal(at(200)) || busy != 35*time.Millisecond {
		t.Errorf("staged at %d ms after %s of statements, want 200 and 35ms", staged.UnixMilli(), busy)
	}
	if staged, _ := w.staging(at(250)); !staged.IsZero() {
		t.Errorf("staged at %d ms without an upload", staged.UnixMilli())
	}
}

func TestLatencyPercentiles(t *testing.T) {
	var committed, seen []time.Time
	for i := range 200 {
		committed, seen = append(committed, at(i*10)), append(seen, at(i*10+200-i))
	}
	got := summarize(committed, seen)
	if got.p50 != 100 || got.p99 != 198 || got.worst != 200 || got.rate < 99.9 || got.rate > 100.1 {
		t.Errorf("got %+v", got)
	}
}

func TestDelayHoldsBackBothDirectionsAndLosesNothing(t *testing.T) {
	echo, err := net.Listen("tcp", "127.0.0.1:0")
	testbed.Must(t, err)
	defer echo.Close()
	go func() {
		if conn, err := echo.Accept(); err == nil {
			defer conn.Close()
			_, _ = io.Copy(conn, conn)
		}
	}()
	link, err := startDelay(echo.Addr().String())
	testbed.Must(t, err)
	defer link.Close()
	conn, err := net.Dial("tcp", link.Addr().String())
	testbed.Must(t, err)
	defer conn.Close()
	testbed.Must(t, conn.SetDeadline(time.Now().Add(testbed.Patience)))

	for range 3 {
		started := time.Now()
		_, err = conn.Write([]byte{1})
		testbed.Must(t, err)
		_, err = conn.Read(make([]byte, 1))
		testbed.Must(t, err)
		roundTrip := time.Since(started)
		t.Log("round trip:", roundTrip)
		if roundTrip < 2*oneWayDelay {
			t.Error("that is too quick")
		}
	}

	sent := make([]byte, 2*packetSize*packetsInFlight)
	_, _ = rand.NewChaCha8([32]byte{}).Read(sent)
	go func() {
		_, _ = conn.Write(sent)
		_ = conn.(*net.TCPConn).CloseWrite()
	}()
	received, err := io.ReadAll(conn)
	testbed.Must(t, err)
	if !bytes.Equal(sent, received) {
		t.Errorf("sent %d bytes and received %d others", len(sent), len(received))
	}
}
