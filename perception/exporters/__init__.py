"""The formats of `--to`. A format is a module with an `Exporter`, and a line in `registry`."""
