"""`--to solo`: a run that Unity's own tools read."""

from gtpipe.perception.exporters.solo.exporter import Solo

__all__ = ["Solo"]
