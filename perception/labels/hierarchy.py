"""Moved to objects.py."""

from gtpipe.perception.labels.objects import descendants

__all__ = ["descendants"]
