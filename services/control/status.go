package control

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/tailrace/tailrace/internal/config"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

const (
	stateStopped   = "stopped"
	stateAbsent    = "absent"
	healthCritical = "critical"
	healthLost     = "lost"
)

var applyNames = map[bool]string{false: string(config.Collapsed), true: string(config.Ordered)}

// Problems returns what in a status needs attention. A maxLag of zero allows any lag.
func Problems(status *pb.StatusResponse, maxLag time.Duration) error {
	var problems []error
	report := func(format string, args ...any) { problems = append(problems, fmt.Errorf(format, args...)) }
	source := status.GetSource()
	for _, message := range []string{status.GetError(), source.GetError()} {
		if message != "" {
			report("%s", message)
		}
	}
	if source.GetSlotHealth() == healthCritical {
		report("the slot holds %s of WAL, which is over source.wal_critical", humanize.IBytes(source.WalHeldBytes))
	}
	for _, target := range status.GetTargets() {
		switch {
		case target.State == stateStopped || target.State == stateAbsent:
			report("target %q is %s: %s", target.Name, target.State, strings.TrimPrefix(cmp.Or(target.Error, "no applier is reporting for it"), fmt.Sprintf("target %q: ", target.Name)))
		case maxLag > 0 && target.Lag == nil:
			report("the lag of target %q is not known", target.Name)
		case maxLag > 0 && target.Lag.AsDuration() > maxLag:
			report("target %q is %s behind", target.Name, target.Lag.AsDuration())
		}
	}
	return errors.Join(problems...)
}

// Summarize returns the status of a pipeline that is not running, from reports read off its databases.
func Summarize(settings *config.Config, source *pb.SourceReport, targets []*pb.TargetReport) *pb.StatusResponse {
	b, now := newBoard(settings), time.Now()
	b.hearSource(source, now)
	for _, target := range targets {
		b.hearTarget(target, now)
	}
	status := b.status(settings, b.decide(now), now)
	status.Running = false
	return status
}

func (b *board) status(settings *config.Config, v *verdict, now time.Time) *pb.StatusResponse {
	status := &pb.StatusResponse{Pipeline: settings.Pipeline, Running: true, Source: b.sourceStatus(settings, now)}
	if problem := cmp.Or(v.broken, b.stale()); problem != nil {
		status.Error = fault.Text(problem)
	}
	configured := make(map[string]bool)
	for _, name := range b.names {
		status.Targets = append(status.Targets, b.targetStatus(name, v, now))
		configured[name], configured[b.targetReport(name).GetMembership().GetMember()] = true, true
	}
	for _, member := range slices.DeleteFunc(slices.Clone(v.roster), func(member string) bool { return configured[member] }) {
		status.Targets = append(status.Targets, &pb.TargetStatus{Name: member, State: stateAbsent, Error: errLeftOut().Error()})
	}
	return status
}

func errLeftOut() error {
	return fault.New("the slot keeps WAL for this target, but the configuration does not have it").WithFix("add it again")
}

func (b *board) sourceStatus(settings *config.Config, now time.Time) *pb.SourceStatus {
	r := b.sourceReport()
	status := &pb.SourceStatus{
		Address: SourceAddress(settings), Slot: b.slot, SlotHealth: "unknown",
		LeftOut: r.GetLeftOut(), Error: r.GetFailure().GetMessage(),
	}
	if status.Error == "" && (b.source == nil || !b.source.alive(now)) {
		status.Error = "no capture service is reporting"
	}
	if r.GetIdentity() == nil {
		return status
	}
	status.Position, status.CheckedAt = event.LSN(r.HeadLsn).String(), timestamppb.New(time.UnixMicro(r.CheckedAt))
	if r.Slot == nil {
		status.SlotHealth = "missing"
		return status
	}
	status.ConfirmedPosition = event.LSN(r.Slot.ConfirmedLsn).String()
	status.WalHeldBytes = r.HeadLsn - min(r.HeadLsn, r.Slot.RestartLsn)
	switch held := int64(status.WalHeldBytes); {
	case r.Slot.Lost:
		status.SlotHealth, status.WalHeldBytes = healthLost, 0
	case held >= settings.Source.WALCritical:
		status.SlotHealth = healthCritical
	case held >= settings.Source.WALWarning:
		status.SlotHealth = "warning"
	default:
		status.SlotHealth = "ok"
	}
	return status
}

func (b *board) targetStatus(name string, v *verdict, now time.Time) *pb.TargetStatus {
	r, source := b.targetReport(name), b.sourceReport()
	status := &pb.TargetStatus{Name: name, Error: r.GetFailure().GetMessage(), LoadedRows: r.GetLoadedRows(), Changes: r.GetChanges()}
	switch phase := r.GetPhase(); {
	case r == nil || !b.targets[name].alive(now):
		status.State = stateAbsent
	case v.refusals[name] != nil:
		status.State, status.Error = stateStopped, fault.Text(v.refusals[name])
	case stopped(r.Failure):
		status.State = stateStopped
	case phase == pb.TargetPhase_TARGET_PHASE_UNSPECIFIED:
		status.State = "idle"
	case phase == pb.TargetPhase_TARGET_PHASE_READY || phase == pb.TargetPhase_TARGET_PHASE_STOPPED:
		status.State = "connecting"
	default:
		status.State = strings.ToLower(strings.TrimPrefix(phase.String(), "TARGET_PHASE_"))
	}
	for _, table := range r.GetTables() {
		status.Tables = append(status.Tables, &pb.TableStatus{
			Schema: table.Schema, Name: table.Name, State: event.PhaseName(table.Phase),
			LoadedRows: table.LoadedRows, EstimatedRows: table.EstimatedRows, Apply: applyNames[table.Ordered], ApplyReason: table.Reason,
		})
	}
	applied := r.GetAppliedLsn()
	if applied == 0 {
		return status
	}
	status.Position = event.LSN(applied).String()
	since := b.history.coveredUntil(event.LSN(applied))
	if r.CommitTime != 0 {
		status.CommittedAt = timestamppb.New(time.UnixMicro(r.CommitTime))
		since = slices.MaxFunc([]time.Time{since, status.CommittedAt.AsTime()}, time.Time.Compare)
	}
	// WAL that holds nothing for the target is no lag, but only a running capture can tell.
	current := source.GetCurrent() && b.source.alive(now) && applied >= source.LastChangeLsn
	head := max(source.GetHeadLsn(), source.GetLastChangeLsn())
	if current || applied >= head && source.GetIdentity() != nil && b.source.alive(now) {
		status.Lag = durationpb.New(0)
		return status
	}
	status.LagBytes = head - min(head, applied)
	if !since.IsZero() {
		status.Lag = durationpb.New(max(0, now.Sub(since)).Round(time.Millisecond))
	}
	return status
}
