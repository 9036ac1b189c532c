# docs/development.md describes these targets.

# The PostgreSQL major version. By default, an installed one or else the newest to be had.
PG          ?=
# Empty for a quicker run without the race detector.
RACE        ?= -race
TEST_FLAGS  ?=
DEMO_FLAGS  ?=
BENCH_FLAGS ?=

PACKAGES := ./... ./integration/...
TOOLS    := bin/buf bin/golangci-lint bin/protoc-gen-go bin/protoc-gen-connect-go

export PATH := $(CURDIR)/bin:$(PATH)
# Without this the Snowflake driver probes cloud metadata addresses.
export SNOWFLAKE_DISABLE_PLATFORM_DETECTION := true

with_postgres = TAILRACE_PG_BIN=$$(scripts/postgres $(PG)) && export TAILRACE_PG_BIN &&
# 11 and 12 can only be sources.
with_target   = $(if $(filter 11 12,$(PG)),TAILRACE_TARGET_PG_BIN=$$(scripts/postgres 13) && export TAILRACE_TARGET_PG_BIN &&)

.PHONY: build test demo bench lint generate clean
.DELETE_ON_ERROR:

build:
	CGO_ENABLED=0 go build -o bin/tailrace ./cmd/tailrace

# No result is cached, because Go cannot see that a test depends on the servers and the binary.
test:
	go build $(RACE) -ldflags=-w -o bin/tailrace-test ./cmd/tailrace
	$(with_target) $(with_postgres) TAILRACE_BIN="$(CURDIR)/bin/tailrace-test" go test $(RACE) -vet=off -count=1 -timeout=30m $(TEST_FLAGS) $(PACKAGES)

demo: build
	CGO_ENABLED=0 go build -o bin/demo ./integration/cmd/demo
	@$(with_postgres) TAILRACE_BIN=bin/tailrace exec bin/demo $(DEMO_FLAGS)

bench: build
	CGO_ENABLED=0 go build -o bin/bench ./integration/cmd/bench
	@$(with_postgres) TAILRACE_BIN=bin/tailrace exec bin/bench $(BENCH_FLAGS)

# The linters compile every dependency. With -race, they and the tests share that work.
lint: $(TOOLS)
	cd proto && ../bin/buf lint && ../bin/buf format --diff --exit-code
	scripts/check-generated
	go vet -race $(PACKAGES)
	GOFLAGS="$$(go env GOFLAGS) -race" bin/golangci-lint run --allow-parallel-runners $(PACKAGES)

generate: $(TOOLS)
	cd proto && ../bin/buf generate

clean:
	rm -rf bin

# One build makes all the tools, so that it keeps every core busy.
$(TOOLS): bin/.tools ;
bin/.tools: tools/go.mod tools/go.sum $(if $(filter-out $(wildcard $(TOOLS)),$(TOOLS)),missing-tool)
	cd tools && GOBIN="$(CURDIR)/bin" go install -ldflags=-w tool
	@touch $@

.PHONY: missing-tool
