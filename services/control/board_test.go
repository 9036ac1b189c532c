package control

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"

	"github.com/tailrace/tailrace/internal/bus"
	"github.com/tailrace/tailrace/internal/config"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// TestBoard runs the scripts in testdata. A script's lines are:
//
//	control NAME...          start control afresh with these targets; a new deployment would be NEW
//	source FIELDS            hear a SourceReport, given as protobuf text over that of a working capture
//	target NAME FIELDS       hear a TargetReport, given as protobuf text over that of an empty, ready target
//	member NAME LSN FIELDS   the same for a streaming member of deployment D
//	roster NAME...           set the roster that members report from now on; at first it is the configured targets
//	after DURATION           let time pass
//	? QUESTION = ANSWER      check an answer (see ask); with ~ for =, check that it contains a text
func TestBoard(t *testing.T) {
	paths, _ := filepath.Glob("testdata/*.txt")
	if len(paths) == 0 {
		t.Fatal("no scripts")
	}
	for _, path := range paths {
		t.Run(filepath.Base(path), func(t *testing.T) {
			text, err := os.ReadFile(path)
			if err != nil {
				t.Fatal(err)
			}
			s := &script{now: time.Unix(1000, 0)}
			for i, line := range strings.Split(string(text), "\n") {
				if words := strings.Fields(line); len(words) > 0 && words[0] != "#" {
					if err := s.run(words[0], words[1:]); err != nil {
						t.Errorf("%s:%d: %s: %v", path, i+1, line, err)
					}
				}
			}
		})
	}
}

type script struct {
	settings *config.Config
	board    *board
	verdict  *verdict
	roster   []string
	now      time.Time
}

// overlay merges protobuf text into a message.
func overlay(message proto.Message, fields []string) error {
	extra := message.ProtoReflect().New().Interface()
	err := prototext.Unmarshal([]byte(strings.Join(fields, " ")), extra)
	proto.Merge(message, extra)
	return err
}

func (s *script) run(command string, args []string) (err error) {
	identity := &pb.SourceIdentity{SystemId: 1, Timeline: 1}
	switch command {
	case "control":
		s.settings = &config.Config{Pipeline: "p", Source: config.Source{URL: "postgres://127.0.0.1/db", WALWarning: 2000, WALCritical: 3000}}
		for _, name := range args {
			s.settings.Targets = append(s.settings.Targets, config.Target{Name: name})
		}
		s.board, s.roster = newBoard(s.settings), args
		s.board.newDeployment = "NEW"
	case "roster":
		s.roster = args
	case "source":
		r := &pb.SourceReport{Instance: "1", Identity: identity, Server: "source", HeadLsn: 1000, CheckedAt: s.now.UnixMicro()}
		err = overlay(r, args)
		s.board.hearSource(r, s.now)
	case "target", "member":
		r := &pb.TargetReport{Name: args[0], Instance: "1", Server: args[0], StateKnown: true, Phase: pb.TargetPhase_TARGET_PHASE_READY}
		if args = args[1:]; command == "member" {
			position, _ := strconv.ParseUint(args[0], 10, 64)
			r.AppliedLsn, r.AckedLsn, r.Phase, args = position, position, pb.TargetPhase_TARGET_PHASE_STREAMING, args[1:]
			r.Membership = &pb.Membership{Deployment: "D", Source: identity, Member: r.Name, Roster: s.roster}
		}
		err = overlay(r, args)
		s.board.hearTarget(r, s.now)
	case "after":
		var pause time.Duration
		pause, err = time.ParseDuration(args[0])
		s.now = s.now.Add(pause)
	case "?":
		at := slices.IndexFunc(args, func(word string) bool { return word == "=" || word == "~" })
		got, want := cmp.Or(s.ask(args[0], args[1:at]), "none"), strings.Join(args[at+1:], " ")
		if got != want && (args[at] == "=" || !strings.Contains(got, want)) {
			return fmt.Errorf("got %s", got)
		}
		return nil
	default:
		return fmt.Errorf("unknown command %q", command)
	}
	s.verdict = s.board.decide(s.now)
	return err
}

func (s *script) ask(question string, args []string) string {
	plan, status := s.verdict.plan, s.board.status(s.settings, s.verdict, s.now)
	var grant *pb.Grant
	var target *pb.TargetStatus
	if i := slices.IndexFunc(plan.Grants, func(g *pb.Grant) bool { return slices.Contains(args, g.Target) }); i >= 0 {
		grant = plan.Grants[i]
	}
	if i := slices.IndexFunc(status.Targets, func(t *pb.TargetStatus) bool { return slices.Contains(args, t.Name) }); i >= 0 {
		target = status.Targets[i]
	}
	switch question {
	case "capture":
		return plan.CaptureInstance
	case "deployment":
		return plan.Deployment
	case "start":
		return fmt.Sprint(plan.StartLsn)
	case "release":
		return fmt.Sprint(plan.ReleaseLsn)
	case "unloaded":
		return strings.Join(plan.UnloadedTargets, " ")
	case "applier":
		return grant.GetInstance()
	case "grant":
		if m := grant.GetMembership(); m != nil {
			return fmt.Sprintf("%s%s in %s with %s", grant.Refusal, m.Member, m.Deployment, strings.Join(m.Roster, " "))
		}
		return grant.GetRefusal()
	case "broken":
		return status.Error
	case "slot":
		return status.Source.SlotHealth
	case "state":
		return target.GetState()
	case "lag":
		if target.GetLag() == nil {
			return ""
		}
		return fmt.Sprint(target.Lag.AsDuration(), " ", target.LagBytes)
	case "problems":
		if err := Problems(status, time.Minute); err != nil {
			return err.Error()
		}
		return ""
	case "trim": // The stream has the sequences 1 to 100, and is "roomy" or "full".
		const maxBytes = 1 << 30
		usage := bus.Usage{First: 1, Last: 100, Messages: 100, Bytes: map[string]uint64{"full": maxBytes}[args[0]]}
		return fmt.Sprint(s.board.trimPoint(usage, maxBytes, s.now))
	}
	return "an unknown question"
}
