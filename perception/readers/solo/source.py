"""The reader of SOLO runs, and the source that it and the legacy reader open."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from gtpipe.errors import DataError, OutOfRangeError
from gtpipe.perception.codecs.image_tensors import shows_transparency
from gtpipe.perception.io.locations import expect, read_each
from gtpipe.perception.io.source_files import Damage, check_depth, fingerprint_of, printable, reading
from gtpipe.perception.model.captures import Captures, Key, Source
from gtpipe.perception.model.column_names import ALPHA, EXTRAS, FILES, METRICS
from gtpipe.perception.model.distributed_map import chunks, distributed_map
from gtpipe.perception.model.location import Location
from gtpipe.perception.model.schema import KEYS, Schema
from gtpipe.perception.model.tensor_column import LazyTensor, TensorColumn
from gtpipe.perception.readers.base import Reader, ReadOptions
from gtpipe.perception.readers.solo import extras, iterations, label_cache
from gtpipe.perception.readers.solo.columns import plan_columns
from gtpipe.perception.readers.solo.definitions import METADATA
from gtpipe.perception.readers.solo.frames import Frame
from gtpipe.perception.readers.solo.label_tables import LabelTables
from gtpipe.perception.readers.solo.layout import is_sequence_folder, is_solo, starts_as_a_run
from gtpipe.perception.readers.solo.runs import CHANGED, Run, SoloRun
from gtpipe.perception.readers.solo.scan import Scan, Summary, scan_run
from gtpipe.perception.readers.solo.values import Row
from gtpipe.perception.views import side_files
from gtpipe.perception.views.splits import split_of_folder

_FOLDERS_AT_ONCE = 2048


class SoloReader(Reader):
    """A SOLO run, or one of its sequences."""

    looks_for = "a SOLO run (sequence.*/step*.frame_data.json)"
    takes_images = True

    def find(self, path: Location) -> list[Location]:
        return [path] if is_solo(path) else []

    def open(self, path: Location, options: ReadOptions) -> Source:
        return RunSource(SoloRun(path), options)

    def is_obvious(self, path: Location) -> bool:
        return starts_as_a_run(path)

    def is_part_of_parent(self, path: Location) -> bool:
        return is_sequence_folder(path)


class RunSource(Source):
    """A SOLO or legacy run. Opening keeps a few numbers of each frame. `read` parses it again unless it is cached."""

    def __init__(self, run: Run, options: ReadOptions) -> None:
        self.format, self._run, self._name = run.format, run, printable(run.name)
        run.images = options.images
        scan = scan_run(run, options)
        if not scan.row_frames:
            damage = f" {scan.skipped[0].what}: {scan.skipped[0].reason}." if scan.skipped else ""
            raise DataError(f"{run.root} has no frame with a camera capture that can be read.{damage}")
        self._definitions, self._frames, self._missing_files = scan.definitions, scan.frames, scan.missing_files
        self._row_frames, self._row_sensors, self._sensors = scan.row_frames, scan.row_sensors, list(scan.sensors)
        self._folders, self._cache = sorted(scan.folders), scan.cache

        tables = LabelTables(scan)
        self.schema, self._targets = plan_columns(scan, tables)
        samples = itertools.chain.from_iterable(scan.sample_images.values())
        if ALPHA in self.schema and not any(shows_transparency(run.locate(name), size) for name, size in samples):
            self.schema = Schema([*self.schema.values(), dataclasses.replace(self.schema[ALPHA], provisional=True)])
        self.notes = [f"{self._name}: {note}" for note in _notes(scan.summary, tables)]
        self.warnings = [printable(warning) for warning in scan.warnings.messages(self._name)]
        self.skipped, self.provenance = scan.skipped, [self._provenance_record(scan)]

    def __len__(self) -> int:
        return len(self._row_frames)

    def read(self, rows: Sequence[int], columns: Sequence[str]) -> Captures:
        schema = self.schema.select(columns)
        if len(schema) == len(KEYS):
            values = [self._key(row) for row in rows]
        else:
            by_frame = [list(group) for _, group in itertools.groupby(rows, self._frame_of)]
            parts = read_each(self._run.root, partial(self._read_frame, schema), by_frame)
            values = list(itertools.chain.from_iterable(parts))
        # One conversion for all columns: each call into Arrow hands the GIL over and has to win it back.
        records = pa.array(values, pa.struct(schema.records_schema()))
        tensors = {name: [row.get(name) for row in values] for name in schema if schema[name].is_tensor}
        for name, column in tensors.items():
            expect(self._run.root, (tensor.path for tensor in column if tensor and tensor.path), name)
        return Captures(
            pa.Table.from_struct_array(records), {name: TensorColumn.of(column) for name, column in tensors.items()}
        )

    def fingerprint(self) -> str:
        own = (folder for folder, _ in itertools.groupby(map(self._run.folder_of, self._frames)))
        folders = chunks(itertools.chain(own, self._folders), len(self._frames), _FOLDERS_AT_ONCE)
        total = sum(distributed_map(partial(_summed_hashes, self._run.root), folders))
        if images := self._run.images:
            moved = (images / name for name in (*map(self._run.folder_of, self._frames), *self._folders))
            total += int(fingerprint_of([images, *dict.fromkeys(moved)]), 16)
        return f"{fingerprint_of(self._run.top_files())} {total}"

    def _provenance_record(self, scan: Scan) -> dict[str, Any]:
        files = scan.definitions.files
        if scan.summary.is_renumbered and METADATA in files and not scan.definitions.states_scenes:
            files[METADATA] |= split_of_folder(self._run.root, METADATA)
        record: dict[str, Any] = {"format": self.format, "run": self._name, "files": files}
        stretches = iterations.stretches(scan.frames.sequences, scan.counted, scan.stated)
        if any(sequence != iteration for sequence, iteration in stretches):
            record["iterations"] = stretches
        return record

    def _frame_of(self, row: int) -> int:
        if not 0 <= row < len(self):
            raise OutOfRangeError(f"There is no row {row}: {self._name} has {len(self)}.")
        return self._row_frames[row]

    def _frame(self, index: int) -> Frame:
        return Frame(self._run, self._frames[index], self._missing_files[index])

    def _cached_frame(self, index: int) -> Frame | None:
        return self._cache.frame(index, self._run, self._frames[index], self._missing_files[index])

    def _key(self, row: int) -> dict[str, Any]:
        file = self._frames[self._frame_of(row)]
        return Key(self._name, file.sequence, file.step, self._sensors[self._row_sensors[row]])._asdict()

    def _read_frame(self, schema: Schema, rows: Sequence[int]) -> list[dict[str, Any]]:
        """Return the values of some rows of one frame."""
        index = self._row_frames[rows[0]]
        with reading(self._run.path_of(self._frames[index])):
            if label_cache.has_columns(schema) and (cached := self._cached_frame(index)):
                with contextlib.suppress(Damage):  # only the file itself can say where in it that is
                    return [self._values(cached, row, schema) for row in rows]
            frame = self._frame(index)
            return [self._values(frame, row, schema) for row in rows]

    def _values(self, frame: Frame, number: int, schema: Schema) -> dict[str, Any]:
        values = self._key(number)
        if values["sensor"] not in frame.cameras:
            raise Damage(CHANGED)
        row = Row(frame, frame.cameras[values["sensor"]], self._targets)
        values |= row.values(schema)
        if METRICS in schema:
            values[METRICS] = extras.metrics_json(row, self._definitions)
        if EXTRAS not in schema and FILES not in schema:
            return values
        # The first row of a frame also carries what belongs to no camera.
        is_first = number == 0 or self._row_frames[number - 1] != self._row_frames[number]
        others = list(self._frames_without_camera(number)) if is_first else []
        if EXTRAS in schema:
            values[EXTRAS] = extras.extras_json(row, self._definitions, others)
        if FILES in schema:
            values[FILES] = _archive(row, [frame, *others] if is_first else [])
        return values

    def _frames_without_camera(self, row: int) -> Iterator[Frame]:
        """Yield the frames without a camera that this row, the first of its frame, carries.

        Each goes to the next frame with a camera, unless only the one before is of the same sequence.
        """
        own, sequences, count = self._row_frames[row], self._frames.sequences, len(self._frames)
        before = self._row_frames[row - 1] if row else -1
        later = (self._row_frames[each] for each in range(row + 1, len(self)))
        after = next((frame for frame in later if frame != own), count)
        for index in itertools.chain(range(before + 1, own), range(own + 1, after)):
            left, right = (before, own) if index < own else (own, after)
            goes_left = right == count or (left >= 0 and sequences[left] == sequences[index] != sequences[right])
            if (left if goes_left else right) != own:
                continue
            with reading(self._run.path_of(self._frames[index])):
                frame = self._frame(index)
                check_depth(frame.node.fields)
            yield frame


def _archive(row: Row, carried: Sequence[Frame]) -> LazyTensor | None:
    """Return the value of `files`: those of the row's camera, and those of no camera in the `carried` frames."""
    in_columns = set(map(row.frame.side_file, row.custom_columns))
    paths = {
        name: frame.locate(path)
        for frame, camera in [(row.frame, row.camera), *((frame, None) for frame in carried)]
        for name, path in frame.custom_files(camera).items()
        if path not in in_columns and frame.has_file(path)
    }
    return LazyTensor.of(side_files.archive(paths)) if paths else None


def _notes(summary: Summary, tables: LabelTables) -> Iterator[str]:
    if names := sorted(tables.numbered_by_name):
        more = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
        yield (
            f"no label table has the semantic class '{names[0]}'{more}. Such classes are numbered by the names seen, "
            "so another run may number them otherwise. Fix the numbers with `classes=`."
        )
    if unmatched := sum(labeler.unmatched for labeler in summary.labelers.values()):
        yield f"{unmatched:,} boxes have a null label name, so they are of no class."
    if summary.given_ids:
        yield f"{summary.given_ids:,} objects had no instance id, and were given one that matches no other object."


def _summed_hashes(root: Location, folders: Sequence[str]) -> int:
    """Hash the files of these folders. A sum does not depend on how the folders are shared among workers."""
    return sum(int(fingerprint_of([root / folder]), 16) for folder in folders)
