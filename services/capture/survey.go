package capture

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/tailrace/tailrace/internal/config"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/postgres"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// maxRefusalsShown keeps a message readable when a whole schema has the same problem.
const maxRefusalsShown = 10

// survey is what capture finds in the source before it changes anything.
type survey struct {
	identity *pb.SourceIdentity
	server   string
	wal      walState
	catalog  *catalog
}

func takeSurvey(ctx context.Context, src *source) (found survey, err error) {
	if found.identity, found.server, err = src.identify(ctx); err != nil {
		return found, err
	}
	if found.wal, err = src.walState(ctx); err != nil {
		return found, err
	}
	found.catalog, err = src.readCatalog(ctx)
	return found, err
}

// check says why the pipeline cannot run. A new one is held to more: a table that goes wrong later is left out
// and reported, so that it does not stop the others.
func (s survey) check(settings *config.Config) error {
	if err := checkPublication(s.catalog, settings); err != nil || s.wal.slot != nil {
		return err
	}
	if unmatched := settings.Tables.Unmatched(s.catalog.names); len(unmatched) > 0 {
		return fault.New("no table of the source matches %s", strings.Join(unmatched, ", ")).
			WithFix("correct or remove it under tables: (a partition is replicated through its root table)")
	}
	if err := summarize(slices.Concat(s.catalog.misconfigured, s.catalog.refused)); err != nil {
		return err
	}
	if s.wal.freeSlots < 1 {
		return errNoFreeSlot
	}
	return nil
}

func summarize(refusals []error) error {
	if len(refusals) > maxRefusalsShown {
		return fmt.Errorf("%w\nand %d more tables", errors.Join(refusals[:maxRefusalsShown]...), len(refusals)-maxRefusalsShown)
	}
	return errors.Join(refusals...)
}

var errNoFreeSlot = fault.New("the source has no free replication slot").
	WithFix("raise max_replication_slots and restart PostgreSQL, or drop a slot that is no longer used (see pg_replication_slots)")

// creations describes what a first run creates in the source.
func (s survey) creations(settings *config.Config) string {
	what := "the replication slot " + settings.Slot()
	if settings.Source.ManagePublication {
		what = fmt.Sprintf("the publication %s of %d tables and %s", postgres.QuoteIdentifier(settings.Source.Publication), len(s.catalog.tables), what)
	}
	return what + ", which holds WAL until every target has it, even while Tailrace is not running"
}

func (s survey) describe(report *pb.SourceReport, settings *config.Config) {
	report.Identity, report.Server = s.identity, s.server
	s.wal.describe(report)
	s.catalog.describe(report, settings)
}

func (w walState) describe(report *pb.SourceReport) {
	report.HeadLsn, report.Slot, report.CheckedAt = uint64(w.head), w.slot, w.at.UnixMicro()
}

func (c *catalog) describe(report *pb.SourceReport, settings *config.Config) {
	report.PublicationOwner, report.LeftOut = publicationOwner(c, settings.Pipeline), c.leftOut()
}
