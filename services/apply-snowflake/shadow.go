package applysnowflake

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/tailrace/tailrace/internal/event"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// A shadow is a folder of the stage, so its rows are written to a table only once. Like notes, its folder and files
// say everything in their names. Files come in groups, of which the last names the ranges that the group holds: until
// that one has arrived, a later session does not count the group.
const (
	// shadowFolder holds the table's ID and version, the oldest snapshot's position, and the epoch and number of
	// the load that began it.
	shadowFolder = "%08x-%016x-%016x-%016x-%08x"
	// groupFile holds the group's name, the file's place in it and its number of rows. Ranges may follow.
	groupFile = "%12s-%x-%x"
	rangeName = "%x_%x"
	// maxGroupRanges keeps a file's name within 255 bytes.
	maxGroupRanges = 10
	// runBits is the width of a run of sequence numbers. What lies above it tells runs apart.
	runBits = 40
)

type shadow struct {
	// root is the stage's folder for all shadows.
	root    string
	tableID uint32
	version uint64
	since   event.LSN
	epoch   int64
	number  uint32

	// earlier holds the files of interrupted loads, with the rows of ranges, less the keys in forgotten.
	earlier   []stagedFile
	ranges    []*pb.PageRange
	forgotten []*sideFile
	// files are those of this session's load, which numbers its rows from sequence.
	files    []stagedFile
	sequence atomic.Int64
}

func (s *shadow) folder() string {
	return s.root + fmt.Sprintf(shadowFolder, s.tableID, s.version, uint64(s.since), s.epoch, s.number) + "/"
}

func groupFileName(group string, index int, rows int64, ranges []*pb.PageRange) string {
	parts := []string{fmt.Sprintf(groupFile, group, index, rows)}
	for _, r := range ranges {
		parts = append(parts, fmt.Sprintf(rangeName, r.Start, r.End))
	}
	return strings.Join(parts, ".") + ".parquet"
}

// parseShadow returns what can be resumed of a folder with the given files, or nil.
func parseShadow(root, folder string, names []string) *shadow {
	s := &shadow{root: root}
	if _, err := fmt.Sscanf(folder, shadowFolder, &s.tableID, &s.version, (*uint64)(&s.since), &s.epoch, &s.number); err != nil {
		return nil
	}
	type group struct {
		files  []stagedFile
		size   int
		ranges []*pb.PageRange
	}
	groups := make(map[string]group)
	for _, name := range names {
		file, id, index := stagedFile{path: name}, "", 0
		if _, err := fmt.Sscanf(name, groupFile, &id, &index, &file.rows); err != nil {
			continue
		}
		g := groups[id]
		g.files = append(g.files, file)
		for _, part := range strings.Split(name, ".")[1:] {
			r := new(pb.PageRange)
			if _, err := fmt.Sscanf(part, rangeName, &r.Start, &r.End); err == nil {
				g.size, g.ranges = index+1, append(g.ranges, r)
			}
		}
		groups[id] = g
	}
	for _, id := range slices.Sorted(maps.Keys(groups)) {
		if g := groups[id]; len(g.files) == g.size {
			s.earlier, s.ranges = append(s.earlier, g.files...), append(s.ranges, g.ranges...)
		}
	}
	slices.SortFunc(s.ranges, func(a, b *pb.PageRange) int { return cmp.Compare(a.Start, b.Start) })
	for i := 1; i < len(s.ranges); i++ {
		// A writer that had been replaced went on uploading beside its successor.
		if end := s.ranges[i-1].End; end == 0 || end > s.ranges[i].Start {
			return nil
		}
	}
	if len(s.ranges) == 0 {
		return nil
	}
	return s
}

// listShadows returns the shadows that can be resumed, by their table's ID, and the folders of all others.
func (w *writer) listShadows(ctx context.Context) (shadows map[uint32]*shadow, useless []string, err error) {
	root := w.books.shadows()
	files, err := w.session.query(ctx, "LIST "+root)
	folders := make(map[string][]string)
	for _, file := range files {
		folder := path.Base(path.Dir(file["name"]))
		folders[folder] = append(folders[folder], path.Base(file["name"]))
	}
	shadows = make(map[uint32]*shadow)
	for _, folder := range slices.Sorted(maps.Keys(folders)) {
		if s := parseShadow(root, folder, folders[folder]); s != nil && shadows[s.tableID] == nil {
			shadows[s.tableID] = s
		} else if strings.Trim(folder, "0123456789abcdef-") == "" {
			useless = append(useless, root+folder+"/")
		}
	}
	return shadows, useless, err
}

func describeShadows(shadows map[uint32]*shadow) (described []*pb.Shadow) {
	for _, id := range slices.Sorted(maps.Keys(shadows)) {
		s := shadows[id]
		described = append(described, &pb.Shadow{TableId: id, Version: s.version, Since: uint64(s.since), Ranges: s.ranges})
	}
	return described
}
