package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

var (
	sectionNames  = []string{"core", "ordered", "more", "setups", "snowflake", "latency", "idle", "scale"}
	coreWorkloads = []string{"oltp", "insert", "churn", "snapshot"}
	moreWorkloads = []string{"uuid-keys", "text-keys", "indexes", "wide", "toast", "many-tables", "keyless", "huge-transaction"}
	coreGoals     = map[string]float64{"oltp": 2, "insert": 2, "churn": 1.5, "snapshot": 1.5}
)

// contest is a row of the speed table: subject should be goal times as fast as peer.
type contest struct {
	subject, peer side
	goal          float64
}

// heat is all that is timed on one workload.
type heat struct {
	workload workload
	contests []contest
	// sides holds each side once, however many contests it is in.
	sides []side
}

// plan is all that one invocation measures.
type plan struct {
	options
	heats []*heat
	// scaled names the workloads that also run at a larger size.
	scaled []string
}

func newPlan(o options) (*plan, error) {
	switch {
	case o.runs < 1 || o.scaleRuns < 1:
		return nil, errors.New("--runs and --scale-runs must be at least 1")
	case o.scale < 2:
		return nil, errors.New("--scale must be at least 2")
	case o.sections == nil && o.workloads == nil:
		o.sections = sectionNames
	case o.sections == nil:
		o.sections = []string{"core", "more"}
	}
	if err := errors.Join(known("sections", o.sections, sectionNames), known("sides", o.sides, []string{"builtin", "tailrace"})); err != nil {
		return nil, err
	}
	p := &plan{options: o}
	names := o.workloads
	if names == nil {
		names = slices.Concat(coreWorkloads, moreWorkloads)
	}
	for _, name := range names {
		w, err := findWorkload(name)
		if err != nil {
			return nil, err
		}
		if h := p.newHeat(w); len(h.sides) > 0 {
			p.heats = append(p.heats, h)
		}
	}
	if len(p.heats) == 0 && !p.has("latency") && !p.has("idle") {
		return nil, errors.New("these --sections, --workloads and --sides leave nothing to measure")
	}
	return p, nil
}

func known(flag string, given, choices []string) error {
	for _, name := range given {
		if !slices.Contains(choices, name) {
			return fmt.Errorf("--%s names %q; choose from %s", flag, name, strings.Join(choices, ", "))
		}
	}
	return nil
}

func (p *plan) has(section string) bool { return slices.Contains(p.sections, section) }

func (p *plan) wants(way side) bool {
	if _, isBuiltin := way.(builtin); isBuiltin {
		return slices.Contains(p.sides, "builtin")
	}
	return slices.Contains(p.sides, "tailrace")
}

func (p *plan) newHeat(w workload) *heat {
	h := &heat{workload: w}
	enter := func(way side) {
		if p.wants(way) && !slices.Contains(h.sides, way) {
			h.sides = append(h.sides, way)
		}
	}
	add := func(subject, peer side, goal float64) {
		h.contests = append(h.contests, contest{subject, peer, goal})
		enter(peer)
		enter(subject)
	}
	goal, core := coreGoals[w.name]
	named := p.workloads != nil
	if core && p.has("core") || !core && p.has("more") {
		add(tailrace{}, builtin{}, max(goal, 1))
	}
	if p.has("ordered") && (named || w.name == "oltp") {
		add(tailrace{ordered: true}, builtin{}, 0.5)
	}
	if p.has("setups") && (named || w.name == "oltp") {
		add(tailrace{separate: true}, builtin{}, 1)
		for _, l := range []layout{{threeTargets: true}, {distant: true}} {
			add(tailrace{layout: l}, builtin{l}, 1)
		}
	}
	if p.has("snowflake") && (named || core) {
		add(snowflake{}, tailrace{}, 1)
	}
	if p.has("scale") && core && p.wants(tailrace{}) {
		enter(tailrace{})
		p.scaled = append(p.scaled, w.name)
	}
	return h
}
