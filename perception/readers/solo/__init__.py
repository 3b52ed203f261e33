"""SOLO, the format that Unity Perception writes."""

from gtpipe.perception.readers.solo.layout import is_solo
from gtpipe.perception.readers.solo.runs import SoloRun
from gtpipe.perception.readers.solo.source import RunSource

__all__ = ["RunSource", "SoloRun", "is_solo"]
