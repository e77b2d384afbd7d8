"""The commands, by family. Each defers its heavy imports, so that `--help` and `validate` start quickly."""
