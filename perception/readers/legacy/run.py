"""A legacy run: captures_*.json and metrics_*.json hold records in chunks, which are gathered here into frames."""

import contextlib
import json
import re
from array import array
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gtpipe.perception.io.cache import ByteCache
from gtpipe.perception.io.json_fields import INTEGER, JsonObject, Node, Objects
from gtpipe.perception.io.limits import MAX_JSON_BYTES
from gtpipe.perception.io.locations import absolute, is_file, is_folder, names_in, size_of
from gtpipe.perception.io.source_files import Damage, Fault, read_bytes, read_json, reading
from gtpipe.perception.model.captures import Source
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.location import Location
from gtpipe.perception.readers.base import Reader, ReadOptions, Scope
from gtpipe.perception.readers.legacy import frames
from gtpipe.perception.readers.legacy.definitions import ANNOTATIONS, METRICS, LegacyDefinitions
from gtpipe.perception.readers.legacy.frames import name_mask_objects
from gtpipe.perception.readers.legacy.iterations import IterationClues
from gtpipe.perception.readers.legacy.record_types import ID
from gtpipe.perception.readers.solo.iterations import Iteration
from gtpipe.perception.readers.solo.layout import MISNAMED, FrameFile, FrameFiles
from gtpipe.perception.readers.solo.runs import CHANGED, Run, Survey
from gtpipe.perception.readers.solo.source import RunSource

_CAPTURES, _METRICS = "captures", "metrics"
_CHUNK = re.compile(r"(captures|metrics)_([0-9]{1,18})\.json", re.IGNORECASE)
_NEAR_MISS = re.compile(r"(captures|metrics)_[0-9].*\.json", re.IGNORECASE)
_BETWEEN_RECORDS = re.compile(r"[\s,]*")
_CACHE_SIZE = 192 * 1024 * 1024
# Measured: parsed JSON takes about this many times the size of its indented text.
_JSON_GROWTH = 3
_STEPS = 2**32


class LegacyReader(Reader):
    """A run in the format that Perception wrote before SOLO."""

    looks_for = "a legacy run (Dataset*/captures_*.json)"
    takes_images = True
    scope = Scope.SHARED

    def find(self, path: Location) -> list[Location]:
        return _json_folders(path)

    def open(self, path: Location, options: ReadOptions) -> Source:
        return RunSource(LegacyRun(path), options)

    def root_of(self, path: Location) -> Location:
        return _root_of(absolute(path))


def _json_folders(path: Location) -> list[Location]:
    """Return the folders of JSON files that make `path` a legacy run: itself, or its `Dataset<guid>` children."""
    if not is_folder(path):
        return []
    if _chunks(path, _CAPTURES):
        return [path]
    children = (path / name for name in sorted(names_in(path)) if name.casefold().startswith("dataset"))
    return [each for each in children if is_folder(each) and _chunks(each, _CAPTURES)]


def _chunks(folder: Location, what: str) -> list[Location]:
    """Return a folder's files of captures, or of metrics, in order."""
    matches = filter(None, map(_CHUNK.fullmatch, names_in(folder)))
    numbered = sorted((int(match[2]), match[0]) for match in matches if match[1].casefold() == what)
    return [folder / name for _, name in numbered]


class _Chunk(NamedTuple):
    records: list[Any]
    nbytes: int


class _Index:
    """Where the captures, or the metrics, of each frame are."""

    def __init__(self, paths: list[Location]) -> None:
        self.paths = paths
        self.keys, self.chunks, self.positions = array("q"), array("i"), array("i")

    def sort(self) -> None:
        """Prepare for `of_frame`, once all records are added."""
        self._order = np.argsort(self.keys, kind="stable")
        self._sorted_keys = np.asarray(self.keys)[self._order]

    def of_frame(self, key: int) -> list[tuple[Location, int]]:
        """Return the file and the position in it of each record of a frame."""
        start, end = np.searchsorted(self._sorted_keys, [key, key + 1])
        return [(self.paths[self.chunks[at]], self.positions[at]) for at in self._order[start:end]]


class LegacyRun(Run):
    """A legacy run's files. Sequences are numbered in the order in which the captures first name them."""

    format = "legacy"

    def __init__(self, folder: Location) -> None:
        super().__init__(folder)
        self._folder, self.root = self.root, _root_of(self.root)
        if self.root != self._folder:
            self.name = self.root.name + (f"/{self._folder.name}" if len(_json_folders(self.root)) > 1 else "")
        self._definitions = LegacyDefinitions()
        self._indexes = {what: _Index(_chunks(self._folder, what)) for what in (_CAPTURES, _METRICS)}
        self._sequences: dict[str, int] = {}
        self._iterations: list[Iteration] = []
        self._cache = ByteCache(_CACHE_SIZE)

    def survey(self, survey: Survey) -> FrameFiles:
        for name in self._definitions.entries:
            if is_file(path := self._folder / f"{name}.json"):
                with survey.attempt(path):
                    self._definitions.load(path)
            elif name == ANNOTATIONS:
                survey.lacks_top_file(path.name)
        self._check_names(survey)
        clues = IterationClues()
        for what, index in self._indexes.items():
            for number, path in enumerate(index.paths):
                with survey.attempt(path, is_last=path == index.paths[-1]):
                    self._index_chunk(what, number, survey, clues)
                survey.options.report(f"Scanning {what}", number + 1, len(index.paths))
        for name, content in self._definitions.as_solo().items():
            with survey.attempt(self._folder / name):
                survey.definitions.take(name, content)
        self._iterations = clues.iterations(len(self._sequences))

        keys = np.unique(self._indexes[_CAPTURES].keys)
        _adopt_strays(np.asarray(self._indexes[_METRICS].keys), keys)
        for index in self._indexes.values():
            index.sort()
        files = FrameFiles()
        for key in keys.tolist():
            files.append(FrameFile.as_unity_names_it(key // _STEPS, key % _STEPS - _STEPS // 2))
        return files

    def read(self, file: FrameFile) -> Any:
        key = _key(file.sequence, file.step)
        captures, metrics, strays = [], [], []
        frame: JsonObject = {}
        for path, node in self._records(_CAPTURES, key):
            with reading(path):
                if self._key_of(node) != key:
                    raise Damage(CHANGED)
                frame = frame or frames.frame_fields(node)
                captures.append(frames.capture(node, frame, self._definitions))
        for path, node in self._records(_METRICS, key):
            with reading(path):
                if self._key_of(node) == key:
                    metrics.append(frames.metric(node, captures, self._definitions))
                else:
                    strays.append(node.fields)
        for capture in captures:
            name_mask_objects(capture, metrics, self._definitions)
        lists = {"captures": captures, "metrics": metrics, "metricsWithoutCapture": strays}
        return frame | {"sequence": file.sequence, "step": file.step} | {k: each for k, each in lists.items() if each}

    def iteration_of(self, file: FrameFile, frame: JsonObject) -> Iteration:
        return self._iterations[file.sequence]

    def path_of(self, file: FrameFile) -> Location:
        return self._indexes[_CAPTURES].of_frame(_key(file.sequence, file.step))[0][0]

    def folder_of(self, file: FrameFile) -> str:
        return "."

    def top_files(self) -> list[Location]:
        return [self._folder]

    def _check_names(self, survey: Survey) -> None:
        """Warn of misnamed and missing chunks. No total is stated, so their numbers are the only sign of a loss."""
        for name in sorted(names_in(self._folder)):
            if _NEAR_MISS.fullmatch(name) and not _CHUNK.fullmatch(name):
                survey.warnings.add(MISNAMED, name)
        for what, index in self._indexes.items():
            numbers = [int(path.stem.rpartition("_")[2]) for path in index.paths]
            for before, number in pairwise([-1, *numbers]):
                if number > before + 1:
                    survey.warnings.add("chunks are missing from the numbering", f"{what}_{before + 1:03}.json")

    def _index_chunk(self, what: str, number: int, survey: Survey, clues: IterationClues) -> None:
        path = self._indexes[what].paths[number]
        records, damage = _read_chunk(path, what)
        for position, record in enumerate(records):
            with survey.attempt(path):
                self._index_record(what, number, position, record, clues)
        if damage:
            raise damage

    def _index_record(self, what: str, chunk: int, position: int, record: JsonObject, clues: IterationClues) -> None:
        node = Node(record, f"{what}[{position}]")
        if what == _METRICS:
            self._definitions.learn(METRICS, id_ := node.required("metric_definition", ID), record)
            if (sequence := self._sequences.get(node.required("sequence_id", ID))) is not None:
                clues.add_metric(sequence, record, self._definitions.entries[METRICS].get(id_, {}))
        else:
            for annotation in node.objects("annotations").nodes():
                if (id_ := frames.definition_id(annotation)) is not None:
                    self._definitions.learn(ANNOTATIONS, id_, annotation.fields)
            sequence = self._sequences.setdefault(node.required("sequence_id", ID), len(self._sequences))
            clues.add_capture(sequence, node.required("step", INTEGER), record.get("filename"))
        index = self._indexes[what]
        index.keys.append(self._key_of(node))
        index.chunks.append(chunk)
        index.positions.append(position)

    def _key_of(self, record: Node) -> int:
        """Return the `_key` of a record's frame. It is negative in a sequence that has no capture."""
        return _key(self._sequences.get(record.required("sequence_id", ID), -1), record.required("step", INTEGER))

    def _records(self, what: str, key: int) -> Iterator[tuple[Location, Node]]:
        for path, position in self._indexes[what].of_frame(key):
            with reading(path):
                records = self._cache.get(path, partial(_sized_chunk, path, what)).records
                if position >= len(records):
                    raise Damage(CHANGED)
                node = Node(records[position], f"{what}[{position}]")
            yield path, node


def _key(sequence: int, step: int) -> int:
    """Return one number for a frame, which sorts as its sequence and step do."""
    return sequence * _STEPS + step + _STEPS // 2


def _root_of(folder: Location) -> Location:
    """Return where file names start from: the folder above, unless the JSON was moved up beside the images."""
    if not folder.name.casefold().startswith("dataset"):
        return folder
    return folder if any(name.startswith("RGB") for name in names_in(folder)) else folder.parent


def _adopt_strays(metric_keys: Array, frame_keys: Array) -> None:
    """Give each metric that has no capture the frame of the metric before it, or else the first frame."""
    if len(frame_keys):
        last_placed = np.maximum.accumulate(np.where(np.isin(metric_keys, frame_keys), np.arange(len(metric_keys)), -1))
        metric_keys[:] = np.where(last_placed < 0, frame_keys[0], metric_keys[last_placed])


def _sized_chunk(path: Location, what: str) -> _Chunk:
    return _Chunk(_read_chunk(path, what)[0], size_of(path) * _JSON_GROWTH)


def _read_chunk(path: Location, what: str) -> tuple[list[Any], Damage | None]:
    """Return a chunk's records. For a file that is cut off, return the whole ones and the damage."""
    try:
        top = Node(read_json(path))
    except Damage as damage:
        if damage.fault is not Fault.CUT_OFF:
            raise
        return list(_whole_records(path, what)), damage
    return Objects(top.fields.get(what), what).items, None


def _whole_records(path: Location, what: str) -> Iterator[Any]:
    with contextlib.suppress(Damage, ValueError, RecursionError):
        text, decoder = read_bytes(path, MAX_JSON_BYTES).decode(errors="replace"), json.JSONDecoder(parse_constant=str)
        end = text.index("[", text.index(f'"{what}"')) + 1
        while gap := _BETWEEN_RECORDS.match(text, end):
            record, end = decoder.raw_decode(text, gap.end())
            yield record
