version: "2"

run:
  tests: true
  relative-path-mode: cfg

linters:
  default: standard # errcheck, govet, ineffassign, staticcheck, unused
  enable:
    - asasalint
    - bidichk
    - bodyclose
    - copyloopvar
    - depguard
    - durationcheck
    - errname
    - errorlint
    - exhaustive
    - exptostd
    - fatcontext
    - gocheckcompilerdirectives
    - gocritic
    - intrange
    - makezero
    - mirror
    - misspell
    - modernize
    - nilerr
    - nilnesserr
    - nolintlint
    - nosprintfhostport
    - predeclared
    - reassign
    - revive
    - rowserrcheck
    - sloglint
    - unconvert
    - unparam
    - usestdlibvars
    - usetesting
    - wastedassign
  settings:
    depguard:
      rules:
        # A service may import its own packages and no other service's.
        capture:
          list-mode: lax
          files: ["**/services/capture/**"]
          allow: [github.com/tailrace/tailrace/services/capture]
          deny: &other-services
            - pkg: github.com/tailrace/tailrace/services
              desc: services talk over NATS; move shared code to internal/
        control:
          list-mode: lax
          files: ["**/services/control/**"]
          allow: [github.com/tailrace/tailrace/services/control]
          deny: *other-services
        apply-postgres:
          list-mode: lax
          files: ["**/services/apply-postgres/**"]
          allow: [github.com/tailrace/tailrace/services/apply-postgres]
          deny: *other-services
        apply-snowflake:
          list-mode: lax
          files: ["**/services/apply-snowflake/**"]
          allow: [github.com/tailrace/tailrace/services/apply-snowflake]
          deny: *other-services
        # Everything else, a service without a rule above included, imports no service.
        shared:
          list-mode: lax
          files:
            - $all
            - "!**/cmd/tailrace/**"
            - "!**/integration/**"
            - "!**/services/capture/**"
            - "!**/services/control/**"
            - "!**/services/apply-postgres/**"
            - "!**/services/apply-snowflake/**"
          deny:
            - pkg: github.com/tailrace/tailrace/services
              desc: only cmd/tailrace wires services together
        testbed:
          list-mode: lax
          files: ["**/integration/testbed/**"]
          allow: [github.com/tailrace/tailrace/integration/testbed]
          deny:
            - pkg: github.com/tailrace/tailrace
              desc: the testbed judges the product, so it shares no code with it
    errcheck:
      exclude-functions:
        - (*github.com/jackc/pgx/v5.Conn).Close
        - (*github.com/jackc/pgx/v5/pgconn.PgConn).Close
        - (github.com/jackc/pgx/v5.Tx).Rollback
        - (*database/sql.Tx).Rollback
    exhaustive:
      default-signifies-exhaustive: true
    govet:
      enable: [nilness, unusedwrite]
    nolintlint:
      require-explanation: true
      require-specific: true
    usetesting:
      os-temp-dir: false
  exclusions:
    generated: strict
    presets: [std-error-handling]

formatters:
  enable: [gofumpt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/tailrace/tailrace]
  exclusions:
    generated: strict

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
