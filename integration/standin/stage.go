package standin

import (
	"context"
	"crypto/md5" //nolint:gosec // Snowflake's checksum of staged files
	"crypto/rand"
	"encoding/hex"
	"errors"
	"io"
	"io/fs"
	"net/http"
	"net/url"
	"os"
	"path"
	"path/filepath"
	"strconv"
	"strings"
	"time"
)

// location is a path in a stage. A stage has no folders: a path is a case-sensitive prefix.
type location struct {
	dir    string // holds the stage's files, each under its escaped path
	label  string // what listings put before a path
	prefix string
}

type stagedFile struct {
	path  string // within the stage
	local string
	info  fs.FileInfo
}

func (a *account) stageDir(id string) string { return filepath.Join(a.server.dir, "stages", id) }

// location parses @~/path or @stage/path.
func (p *parser) location() location {
	text, isStage := strings.CutPrefix(p.take(tokenLocation, tokenString).text, "@")
	if !isStage {
		refuse(codeUnsupported, "the stand-in has only user stages and named internal stages")
	}
	name, prefix, _ := strings.Cut(text, "/")
	if name == "~" {
		return location{dir: p.session.account.stageDir("user"), prefix: prefix}
	}
	tokens, _ := tokenize(name)
	inner := &parser{session: p.session, tokens: tokens}
	stage := p.existing(inner.stageName())
	inner.take(tokenEnd)
	return location{dir: p.session.account.stageDir(stage.ID), label: strings.ToLower(stage.Name.Stage) + "/", prefix: prefix}
}

// join gives the path of a file named relative to the location.
func (l location) join(name string) string {
	if l.prefix == "" || strings.HasSuffix(l.prefix, "/") {
		return l.prefix + name
	}
	return l.prefix + "/" + name
}

func (l location) files() ([]stagedFile, error) {
	entries, err := os.ReadDir(l.dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var files []stagedFile
	for _, e := range entries {
		name, err := url.QueryUnescape(e.Name())
		if err != nil || !strings.HasPrefix(name, l.prefix) {
			continue
		}
		if info, err := e.Info(); err == nil { // or else it has just been removed
			files = append(files, stagedFile{name, filepath.Join(l.dir, e.Name()), info})
		}
	}
	return files, nil
}

func (f stagedFile) checksum() (string, error) {
	file, err := os.Open(f.local)
	if err != nil {
		return "", err
	}
	defer file.Close()
	hash := md5.New() //nolint:gosec // Snowflake's checksum of staged files
	_, err = io.Copy(hash, file)
	return hex.EncodeToString(hash.Sum(nil)), err
}

// putStatement answers as an account on Google Cloud does, with a presigned URL. The driver
// sends the statement again for each file, with the file's name after any wildcard.
func (p *parser) putStatement() statement {
	source, isFile := strings.CutPrefix(p.take(tokenLocation, tokenString).text, "file://")
	if !isFile {
		refuse(codeSyntax, "PUT needs a file:// URL")
	}
	to := p.location()
	compress, compression, parallel := true, "AUTO_DETECT", 4
	p.options(map[string]func(){
		"AUTO_COMPRESS":      p.flag(&compress),
		"OVERWRITE":          p.flag(new(bool)),
		"SOURCE_COMPRESSION": func() { compression = p.choice("AUTO_DETECT", "NONE", "GZIP", "ZSTD") },
		"PARALLEL":           func() { parallel = p.integer() },
	})
	if parallel < 1 || parallel > 99 {
		refuse(codeInvalidOption, "invalid value [%d] for parameter 'PARALLEL'", parallel)
	}
	name := path.Base(source)
	name = name[strings.LastIndex(name, "*")+1:]
	a := p.session.account
	return statement{writes: to.label != "", run: func(context.Context) (*result, error) {
		ticket := rand.Text()
		a.mu.Lock()
		defer a.mu.Unlock()
		a.uploads[ticket] = filepath.Join(to.dir, url.QueryEscape(to.join(name)))
		return &result{transfer: object{
			"command": "UPLOAD", "src_locations": []string{source}, "parallel": parallel,
			"autoCompress": compress, "sourceCompression": compression, "overwrite": true,
			"stageInfo": object{
				"locationType": "GCS", "location": "standin/" + to.prefix,
				"presignedUrl": "http://" + a.server.addr + "/upload/" + ticket,
				// Should the driver ever lack the URL, it must not turn to Google's.
				"endPoint": a.server.addr,
			},
		}}, nil
	}}
}

func (a *account) handleUpload(w http.ResponseWriter, r *http.Request) {
	a.mu.Lock()
	target, ok := a.uploads[r.PathValue("ticket")]
	a.mu.Unlock()
	if !ok {
		http.NotFound(w, r)
		return
	}
	if err := a.store(target, r.Body); err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
	}
}

// store makes a file appear whole or not at all.
func (a *account) store(target string, content io.Reader) error {
	if err := os.MkdirAll(filepath.Dir(target), 0o700); err != nil {
		return err
	}
	file, err := os.CreateTemp(a.server.dir, "upload")
	if err != nil {
		return err
	}
	defer os.Remove(file.Name())
	_, err = io.Copy(file, content)
	if err := errors.Join(err, file.Close()); err != nil {
		return err
	}
	return os.Rename(file.Name(), target)
}

func (p *parser) listStatement() statement {
	at := p.location()
	return statement{run: func(context.Context) (*result, error) {
		files, err := at.files()
		r := listing("name", "size", "md5", "last_modified")
		for _, f := range files {
			if sum, err := f.checksum(); err == nil { // or else it has just been removed
				r.add(at.label+f.path, strconv.FormatInt(f.info.Size(), 10), sum, f.info.ModTime().UTC().Format(time.RFC1123))
			}
		}
		return r, err
	}}
}

func (p *parser) removeStatement() statement {
	at := p.location()
	return statement{writes: at.label != "", run: func(context.Context) (*result, error) {
		files, err := at.files()
		r := listing("name", "result")
		for _, f := range files {
			err = errors.Join(err, os.RemoveAll(f.local))
			r.add(at.label+f.path, "removed")
		}
		return r, err
	}}
}
