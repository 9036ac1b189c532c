// Package terminal is what a person sees: logs, questions, progress bars and the status.
package terminal

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"log/slog"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"
	"unicode"

	"golang.org/x/term"
)

// Stderr is standard error, shared by logs and progress bars.
type Stderr struct {
	mu sync.Mutex
	// bars, while set, takes log lines and prints them above the bars.
	bars io.Writer
}

func (s *Stderr) Write(line []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.bars != nil {
		return s.bars.Write(line)
	}
	return os.Stderr.Write(line)
}

func (s *Stderr) divert(bars io.Writer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.bars = bars
}

// Logger returns a logger that writes one line for each record.
func (s *Stderr) Logger(level slog.Level) *slog.Logger {
	oneLine := strings.NewReplacer("\n  fix: ", "; fix: ", "\n", "; ")
	return slog.New(slog.NewTextHandler(s, &slog.HandlerOptions{Level: level, ReplaceAttr: func(_ []string, attr slog.Attr) slog.Attr {
		switch {
		case attr.Key == slog.TimeKey && isTerminal(os.Stderr):
			return slog.String(attr.Key, attr.Value.Time().Format(time.TimeOnly))
		case attr.Key == slog.MessageKey || attr.Key == "error":
			return slog.String(attr.Key, oneLine.Replace(attr.Value.String()))
		}
		return attr
	}}))
}

func isTerminal(file *os.File) bool { return term.IsTerminal(int(file.Fd())) }

// Interactive reports whether somebody can be asked.
func Interactive() bool { return isTerminal(os.Stdin) && isTerminal(os.Stderr) }

// asking keeps two questions from being asked at once.
var asking sync.Mutex

// Ask asks a question, and reports whether the answer is yes.
func Ask(ctx context.Context, question string) bool {
	asking.Lock()
	defer asking.Unlock()
	fmt.Fprintf(os.Stderr, "%s [y/N] ", Printable(question))
	answers := make(chan string, 1)
	go func() {
		// A read from the terminal cannot be interrupted; it ends with the process.
		answer, _ := bufio.NewReader(os.Stdin).ReadString('\n')
		answers <- strings.ToLower(strings.TrimSpace(answer))
	}()
	select {
	case answer := <-answers:
		return answer == "y" || answer == "yes"
	case <-ctx.Done():
		return false
	}
}

// Printable escapes the control characters that a name or a server's message could use to take over a terminal.
// It keeps line breaks.
func Printable(text string) string {
	var safe strings.Builder
	for _, r := range text {
		if r != '\n' && unicode.IsControl(r) {
			safe.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		} else {
			safe.WriteRune(r)
		}
	}
	return safe.String()
}
