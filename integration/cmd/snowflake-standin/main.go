// Command snowflake-standin serves the Snowflake stand-in on loopback until it is
// interrupted. Its first line of output is a ready value for tailrace's --target.
package main

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/tailrace/tailrace/integration/standin"
)

func main() {
	dir := flag.String("dir", "", "folder that keeps the data, the key pair and the port (required)")
	flag.Parse()
	if *dir == "" || flag.NArg() > 0 {
		flag.Usage()
		os.Exit(2)
	}
	if err := serve(*dir); err != nil {
		fmt.Fprintln(os.Stderr, "snowflake-standin:", err)
		os.Exit(1)
	}
}

func serve(dir string) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	server, err := standin.Start(dir)
	if err != nil {
		return err
	}
	fmt.Println(server.URL())
	<-ctx.Done()
	return server.Close()
}
