"""Runs the command line as `python -m gtpipe`."""

from gtpipe.cli import main

main()
