package control

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// startPatience is how long capture waits for targets that have not reported their position.
// One that turns out to be further behind gets a replay.
const startPatience = 5 * time.Second

// verdict is what follows from the board.
type verdict struct {
	plan *pb.Plan
	// broken says why continuity cannot be proved, which only a person can put right.
	broken error
	// refusals says which targets must not be written, and why.
	refusals map[string]error
	roster   []string
	// members maps the name of each target that belongs to the deployment, or may join it, to its name on the roster.
	members map[string]string
}

// decide applies the rules of ownership and release.
func (b *board) decide(now time.Time) *verdict {
	source := b.sourceReport()
	v := &verdict{refusals: make(map[string]error), members: make(map[string]string), plan: &pb.Plan{
		SourceKnown: source.GetIdentity() != nil, SlotExists: source.GetSlot() != nil,
		FlushLsn: uint64(b.flush), Finishing: b.finishing, ControlInstance: b.instance,
	}}
	if b.source != nil && b.source.alive(now) {
		v.plan.CaptureInstance = source.Instance
	}
	var deployment string
	if v.plan.SourceKnown {
		b.refuseStrangers(v)
		deployment = b.chooseDeployment(v)
	}
	if deployment != "" {
		b.seat(v, deployment)
		b.direct(v, deployment, now)
	}
	for _, name := range slices.Sorted(maps.Keys(b.targets)) {
		if target := b.targets[name]; target.alive(now) {
			v.plan.Grants = append(v.plan.Grants, b.grant(v, deployment, target.report))
		}
	}
	return v
}

// refuseStrangers refuses the targets whose contents do not come from this source's history.
func (b *board) refuseStrangers(v *verdict) {
	source := b.sourceReport()
	servers := make(map[string]string)
	for _, name := range slices.Sorted(maps.Keys(b.targets)) {
		r := b.targetReport(name)
		switch {
		case !slices.Contains(b.names, name):
			v.refusals[name] = errNotConfigured()
		case !r.StateKnown:
		case r.Server == source.Server:
			v.refusals[name] = errIsSource()
		case r.Server != "" && servers[r.Server] != "":
			v.refusals[name] = errSameDatabase(servers[r.Server])
		case r.AppliedLsn != 0 && !proto.Equal(r.Membership.GetSource(), source.Identity):
			v.refusals[name] = errOtherSource(r.Membership.GetSource(), source.Identity)
		case r.AheadOfSource:
			v.refusals[name] = errSourceRewound(event.LSN(r.AppliedLsn))
		default:
			servers[r.Server] = name
		}
	}
}

// witnesses returns the reports of the targets that belong to some deployment on this source, the furthest first.
func (b *board) witnesses(v *verdict) []*pb.TargetReport {
	var reports []*pb.TargetReport
	for _, name := range b.names {
		r := b.targetReport(name)
		if r.GetMembership() != nil && v.refusals[name] == nil && proto.Equal(r.Membership.Source, b.source.report.Identity) {
			reports = append(reports, r)
		}
	}
	slices.SortStableFunc(reports, func(a, b *pb.TargetReport) int { return cmp.Compare(b.AppliedLsn, a.AppliedLsn) })
	return reports
}

// chooseDeployment returns the deployment that the targets are to belong to, or "" if that is not yet, or not, known.
func (b *board) chooseDeployment(v *verdict) string {
	source, witnesses := b.sourceReport(), b.witnesses(v)
	if source.Slot == nil {
		b.deployment = ""
		if len(witnesses) > 0 && witnesses[0].AppliedLsn != 0 && !b.creating {
			v.broken = errSlotGone(b.slot, witnesses[0].Name)
			return ""
		}
		// A new pipeline starts only when all of it works, so that a mistake leaves no slot behind.
		if !b.creating && slices.ContainsFunc(b.names, func(name string) bool { return !checked(b.targetReport(name)) || v.refusals[name] != nil }) {
			return ""
		}
		if len(witnesses) > 0 && !b.creating {
			b.newDeployment = witnesses[0].Membership.Deployment
		}
		return b.newDeployment
	}

	b.creating = false
	if source.Slot.Lost {
		v.broken = errSlotLost(b.slot)
		return ""
	}
	unknown := func(name string) bool { return !b.targetReport(name).GetStateKnown() || v.refusals[name] != nil }
	if !slices.ContainsFunc(witnesses, func(r *pb.TargetReport) bool { return r.Membership.Deployment == b.deployment }) {
		b.deployment = ""
	}
	// Without our mark on the publication, a target that is level with the slot is the only firm proof.
	settled := !slices.ContainsFunc(b.names, func(name string) bool { return unknown(name) && b.targetReport(name).GetFailure() == nil })
	for _, r := range witnesses {
		owner := source.PublicationOwner
		if b.deployment == "" && (owner == r.Membership.Deployment || owner == "" && (r.AppliedLsn >= source.Slot.ConfirmedLsn || settled)) {
			b.deployment = r.Membership.Deployment
		}
	}
	if b.deployment == "" && !slices.ContainsFunc(b.names, unknown) {
		v.broken = errSlotUnproved(b.slot)
	}
	return b.deployment
}

// seat works out the roster: all that any member has stored, and the newcomers that are ready.
func (b *board) seat(v *verdict, deployment string) {
	slot := b.sourceReport().Slot
	seated := make(map[string]string)
	seat := func(name, member string) {
		if other := seated[member]; other != "" {
			v.refusals[name] = errSeatTaken(other, member)
			return
		}
		seated[member], v.members[name], v.roster = name, member, append(v.roster, member)
	}
	for _, r := range b.witnesses(v) {
		switch {
		case r.Membership.Deployment != deployment && r.AppliedLsn != 0:
			v.refusals[r.Name] = errOtherDeployment(b.slot)
		case r.Membership.Deployment != deployment:
		case r.AppliedLsn != 0 && r.AppliedLsn < slot.GetConfirmedLsn():
			v.refusals[r.Name] = errBehindSlot(event.LSN(r.AppliedLsn), event.LSN(slot.GetConfirmedLsn()))
			v.roster = append(v.roster, r.Membership.Roster...)
		default:
			seat(r.Name, r.Membership.Member)
			v.roster = append(v.roster, r.Membership.Roster...)
		}
	}
	for _, name := range b.names {
		if checked(b.targetReport(name)) && v.members[name] == "" && v.refusals[name] == nil {
			seat(name, name)
		}
	}
	slices.Sort(v.roster)
	v.roster = slices.Compact(v.roster)
}

// direct fills in what capture is to do.
func (b *board) direct(v *verdict, deployment string, now time.Time) {
	acked := make(map[string]uint64)
	agreed, settled := true, true
	var start uint64
	for _, name := range b.names {
		r := b.targetReport(name)
		belongs := v.members[name] != "" && r.Membership.GetDeployment() == deployment
		agreed = agreed && belongs
		settled = settled && (r.GetStateKnown() || r.GetFailure() != nil)
		if belongs {
			acked[v.members[name]] = min(r.AckedLsn, cmp.Or(r.HoldLsn, r.AckedLsn))
		}
		if r == nil || !b.targets[name].alive(now) || v.refusals[name] != nil {
			continue
		}
		if r.AppliedLsn == 0 && r.Failure == nil {
			v.plan.UnloadedTargets = append(v.plan.UnloadedTargets, name)
		}
		if belongs && r.AppliedLsn != 0 && (start == 0 || r.AppliedLsn < start) {
			start = r.AppliedLsn
		}
		if b.once && b.flush != 0 {
			b.flush = max(b.flush, event.LSN(r.AwaitedLsn))
		}
	}
	if !v.plan.SlotExists {
		if b.creating = b.creating || agreed; !b.creating {
			return
		}
	}

	// Targets tell capture what the configuration's column names have meant, so it must hear them before it reads rows.
	if !settled && now.Sub(b.sourceKnownAt) <= startPatience {
		return
	}
	v.plan.Deployment, v.plan.FlushLsn = deployment, uint64(b.flush)
	if b.once {
		v.plan.StopLsn = uint64(b.flush)
	}
	if !b.once || b.flush != 0 {
		v.plan.StartLsn = start
	}
	// The slot waits for every member, running or not. One that has not been heard from counts as zero.
	for i, member := range v.roster {
		if i == 0 || acked[member] < v.plan.ReleaseLsn {
			v.plan.ReleaseLsn = acked[member]
		}
	}
}

func (b *board) grant(v *verdict, deployment string, r *pb.TargetReport) *pb.Grant {
	grant := &pb.Grant{Target: r.Name, Instance: r.Instance}
	if member := v.members[r.Name]; member != "" && b.mayJoin(v, deployment, r) {
		grant.Membership = &pb.Membership{Deployment: deployment, Source: b.sourceReport().Identity, Member: member, Roster: v.roster}
	}
	if refusal := v.refusals[r.Name]; refusal != nil {
		grant.Refusal = fault.Text(refusal)
	}
	return grant
}

// mayJoin holds a newcomer back until a member has stored its name. Otherwise a later run without the newcomer
// would not know to wait for it.
func (b *board) mayJoin(v *verdict, deployment string, r *pb.TargetReport) bool {
	if !v.plan.SlotExists || r.Membership.GetDeployment() == deployment {
		return true
	}
	hopeless := true
	for name := range v.members {
		if sponsor := b.targetReport(name); sponsor.Membership.GetDeployment() == deployment {
			if slices.Contains(sponsor.Membership.Roster, v.members[r.Name]) {
				return true
			}
			hopeless = hopeless && stopped(sponsor.Failure)
		}
	}
	if hopeless {
		v.refusals[r.Name] = errNoSponsor()
	}
	return false
}
