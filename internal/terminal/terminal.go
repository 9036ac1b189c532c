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

	"github.com/lmittmann/tint"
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

// Logger returns a logger that writes one line for each record. Messages are not quoted, so SQL in them can be pasted.
func (s *Stderr) Logger(level slog.Level) *slog.Logger {
	oneLine := strings.NewReplacer("\n  ", "; ", "\n", "; ")
	options := &tint.Options{Level: level, TimeFormat: "2006-01-02T15:04:05.000Z07:00", NoColor: true}
	if isTerminal(os.Stderr) {
		options.TimeFormat, options.NoColor = time.TimeOnly, os.Getenv("NO_COLOR") != ""
	}
	options.ReplaceAttr = func(_ []string, attr slog.Attr) slog.Attr {
		if attr.Key == slog.MessageKey || attr.Value.Kind() == slog.KindString {
			return slog.String(attr.Key, Printable(oneLine.Replace(attr.Value.String())))
		}
		return attr
	}
	return slog.New(tint.NewTextHandler(s, options))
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
