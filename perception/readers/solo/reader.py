"""The reader of SOLO runs."""

from gtpipe.perception.model.captures import Source
from gtpipe.perception.model.location import Location
from gtpipe.perception.readers.base import Reader, ReadOptions
from gtpipe.perception.readers.solo.layout import is_sequence_folder, is_solo, starts_as_a_run
from gtpipe.perception.readers.solo.runs import SoloRun
from gtpipe.perception.readers.solo.source import RunSource


class SoloReader(Reader):
    """A SOLO run, or one of its sequences."""

    looks_for = "a SOLO run (sequence.*/step*.frame_data.json)"

    def find(self, path: Location) -> list[Location]:
        return [path] if is_solo(path) else []

    def open(self, path: Location, options: ReadOptions) -> Source:
        return RunSource(SoloRun(path), options)

    def is_obvious(self, path: Location) -> bool:
        return starts_as_a_run(path)

    def is_part_of_parent(self, path: Location) -> bool:
        return is_sequence_folder(path)
