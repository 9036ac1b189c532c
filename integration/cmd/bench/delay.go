package main

import (
	"bytes"
	"net"
	"sync"
	"time"
)

const (
	oneWayDelay = 2500 * time.Microsecond
	// gatherPause follows a short read, so that a stream of small messages does not cost two system calls each.
	gatherPause = 200 * time.Microsecond
	// A direction holds up to 8 MiB in flight, which at this delay allows over 3 GB/s.
	packetSize, packetsInFlight = 64 << 10, 128
)

// startDelay forwards loopback connections to address, delaying each direction by oneWayDelay.
// Closing the listener stops new connections; each of the others lasts until its ends hang up.
func startDelay(address string) (net.Listener, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			go relay(client.(*net.TCPConn), address)
		}
	}()
	return listener, nil
}

func relay(client *net.TCPConn, address string) {
	defer client.Close()
	server, err := net.Dial("tcp", address)
	if err != nil {
		return // the client sees its connection close
	}
	defer server.Close()
	var directions sync.WaitGroup
	directions.Go(func() { copyLate(server.(*net.TCPConn), client) })
	directions.Go(func() { copyLate(client, server.(*net.TCPConn)) })
	directions.Wait()
}

// copyLate keeps reading while earlier bytes wait their turn, so the delay does not limit throughput.
func copyLate(to, from *net.TCPConn) {
	type packet struct {
		data []byte
		due  time.Time
	}
	inFlight := make(chan packet, packetsInFlight)
	go func() {
		defer close(inFlight)
		buffer := make([]byte, packetSize)
		for {
			n, err := from.Read(buffer)
			if err != nil {
				return
			}
			arrived := time.Now()
			inFlight <- packet{bytes.Clone(buffer[:n]), arrived.Add(oneWayDelay)}
			if n < packetSize/2 {
				sleepUntil(arrived.Add(gatherPause))
			}
		}
	}()
	for p := range inFlight {
		sleepUntil(p.due)
		if _, err := to.Write(p.data); err != nil {
			_ = from.Close() // ends the reader
		}
	}
	_ = to.CloseWrite()
}
