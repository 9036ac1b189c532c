package config

import "github.com/tailrace/tailrace/internal/fault"

func fromFile(path string, _ []byte) (*Config, error) {
	return nil, fault.New("%s: configuration files are not supported by this version", path).
		WithFix("pass --source URL and --target URL")
}
