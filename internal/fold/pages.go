package fold

const pageRows = 1024

// pagedRows is a list that grows without copying what it has, once it is past its first page.
type pagedRows struct {
	pages [][]Row
	count int
}

func (p *pagedRows) at(i int) *Row { return &p.pages[uint(i)/pageRows][uint(i)%pageRows] }

func (p *pagedRows) add(row Row) {
	if p.count%pageRows == 0 {
		p.pages = append(p.pages, make([]Row, 0, min(p.count, pageRows)))
	}
	last := &p.pages[len(p.pages)-1]
	*last = append(*last, row)
	p.count++
}
