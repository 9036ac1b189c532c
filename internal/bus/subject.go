package bus

import (
	"fmt"
	"strings"
)

// Topic is the last part of the subject of a message that is not stored.
type Topic string

// The topics on which services talk.
const (
	SourceReports   Topic = "report.source"
	TargetReports   Topic = "report.target"
	Plans           Topic = "plan"
	CatalogRequests Topic = "request.catalog"
	BarrierRequests Topic = "request.barrier"
	LoadRequests    Topic = "request.load"
	ReplayRequests  Topic = "request.replay"
	FetchRequests   Topic = "request.fetch"
)

// Decisions returns the topic on which one applier hears of a person's decisions.
func Decisions(instance string) Topic { return Topic("request.decision." + EscapeToken(instance)) }

func (b *Bus) subject(topic Topic) string { return b.prefix + string(topic) }

func (b *Bus) commitSubject() string { return b.prefix + "commit" }

func (b *Bus) tableSubject(schema, table string) string {
	return b.prefix + "table." + EscapeToken(schema) + "." + EscapeToken(table)
}

// EscapeToken turns a name into one subject token. It percent-encodes every byte but letters, digits, '_' and '-',
// so any URL library can undo it.
func EscapeToken(name string) string {
	var token strings.Builder
	for _, c := range []byte(name) {
		if c >= 'a' && c <= 'z' || c >= 'A' && c <= 'Z' || c >= '0' && c <= '9' || c == '_' || c == '-' {
			token.WriteByte(c)
		} else {
			fmt.Fprintf(&token, "%%%02X", c)
		}
	}
	return token.String()
}
