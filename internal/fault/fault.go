// Package fault gives errors the two things an operator and a retry loop need:
// a remedy, and whether waiting can be expected to help.
package fault

import (
	"errors"
	"fmt"
	"strings"
)

// Error is a failure with a known remedy.
type Error struct {
	// Cause says what went wrong, in the user's terms.
	Cause error
	// Fix says what to do about it, as an instruction.
	Fix string
}

func (e *Error) Error() string { return e.Cause.Error() + "\n  fix: " + e.Fix }

func (e *Error) Unwrap() error { return e.Cause }

// New formats a cause as fmt.Errorf does. Finish it with WithFix.
func New(format string, args ...any) *Error {
	return &Error{Cause: fmt.Errorf(format, args...)}
}

// WithFix sets the remedy.
func (e *Error) WithFix(format string, args ...any) error {
	e.Fix = fmt.Sprintf(format, args...)
	return e
}

type transientError struct{ error }

func (e transientError) Unwrap() error { return e.error }

// Transient marks err as a hiccup that an immediate retry should cure, such as a
// dropped connection or a deadlock. Unmarked errors are shown as the reason for a stop.
func Transient(err error) error {
	if err == nil {
		return nil
	}
	return transientError{err}
}

// IsTransient reports whether err, or an error that it wraps, was marked by Transient.
func IsTransient(err error) bool {
	_, ok := errors.AsType[transientError](err)
	return ok
}

// Text returns err's message as valid UTF-8, which a protobuf string must be. A server's message may quote any bytes.
func Text(err error) string { return strings.ToValidUTF8(err.Error(), "\uFFFD") }
