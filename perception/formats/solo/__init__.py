"""SOLO, the format that Unity Perception writes."""

from gtpipe.perception.formats.solo.layout import is_sequence_folder, is_solo
from gtpipe.perception.formats.solo.source import SoloSource

__all__ = ["SoloSource", "is_sequence_folder", "is_solo"]
