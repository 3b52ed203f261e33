"""The `gtpipe` command: parse, call the API, print."""

from gtpipe.cli.commands import main

__all__ = ["main"]
