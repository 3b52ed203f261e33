"""SOLO, the format that Unity Perception writes."""

from gtpipe.perception.formats.solo.layout import is_solo
from gtpipe.perception.formats.solo.runs import SoloRun
from gtpipe.perception.formats.solo.source import RunSource

__all__ = ["RunSource", "SoloRun", "is_solo"]
