module github.com/tailrace/tailrace/tools

go 1.26.0
