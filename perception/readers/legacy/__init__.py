"""The format that Perception wrote before SOLO."""

from gtpipe.perception.readers.legacy.run import LegacyRun, json_folders

__all__ = ["LegacyRun", "json_folders"]
