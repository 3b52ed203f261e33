"""A Perception run as a source of captures."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from gtpipe.errors import DataError, OutOfRangeError
from gtpipe.perception.captures import Captures, Key, Progress, Source
from gtpipe.perception.element_type import Array
from gtpipe.perception.formats.files import Damage, check_depth, fingerprint_of, printable, reading
from gtpipe.perception.formats.images import ImageCell, shows_transparency
from gtpipe.perception.formats.solo import leftovers, side_files
from gtpipe.perception.formats.solo.columns import ALPHA, EXTRAS, FILES, METRICS, plan_columns
from gtpipe.perception.formats.solo.frames import Frame
from gtpipe.perception.formats.solo.rows import CHANGED, Row
from gtpipe.perception.formats.solo.runs import Run
from gtpipe.perception.formats.solo.scan import Scan
from gtpipe.perception.locations import (
    expect,
    is_file,
    read_each,
)
from gtpipe.perception.schema import Schema


class RunSource(Source):
    """Opening reads every frame's JSON once and keeps a few numbers of each; `read` parses it again."""

    def __init__(self, run: Run, *, skip_damaged: bool = False, progress: Progress | None = None) -> None:
        self.format, self._run, self._name, root = run.format, run, printable(run.name), run.root
        scan = Scan(run, skip_damaged, progress)
        if not scan.row_frames:
            damage = f" {scan.skipped[0].what}: {scan.skipped[0].reason}." if scan.skipped else ""
            raise DataError(f"{root} has no frame with a camera capture that can be read.{damage}")
        self._definitions, self._frames = scan.definitions, scan.frames
        self._row_frames, self._row_sensors, self._sensors = (
            scan.row_frames,
            scan.row_sensors,
            [*scan.sensors],
        )
        self._folders = sorted(scan.folders)
        self._keepers = _keepers(np.asarray(scan.frames.sequences), np.asarray(scan.row_frames))

        self.schema, self._targets = plan_columns(scan)
        samples = (sample for pictures in scan.sample_pictures.values() for sample in pictures)
        if ALPHA in self.schema and not any(shows_transparency(root / name, size) for name, size in samples):
            self.unconfirmed = frozenset({ALPHA})
        self.warnings = [printable(warning) for warning in scan.troubles.warnings(self._name)]
        self.skipped = scan.skipped
        self.provenance = [{"format": self.format, "run": self._name, "files": scan.definitions.files}]

    def __len__(self) -> int:
        return len(self._row_frames)

    def read(self, rows: Sequence[int], columns: Sequence[str]) -> Captures:
        schema = self.schema.select(columns)
        if len(schema) == len(Key._fields):
            cells = list(self._cells(rows, schema))
        else:
            frames = [list(group) for _, group in itertools.groupby(rows, self._frame_of)]
            parts = read_each(self._run.root, lambda frame: list(self._cells(frame, schema)), frames)
            cells = [row for part in parts for row in part]
        arrow_schema = schema.records_schema()
        # One conversion for all columns: each call into Arrow hands the GIL over and has to win it back.
        records = pa.array(cells, pa.struct(arrow_schema))
        tensors = {name: [row.get(name) for row in cells] for name in schema if schema[name].is_tensor}
        for name, column in tensors.items():
            expect(self._run.root, (cell.path for cell in column if isinstance(cell, ImageCell)), name)
        return Captures(pa.Table.from_struct_array(records), tensors)

    def fingerprint(self) -> str:
        return fingerprint_of([*self._run.top_files(), *(self._run.root / folder for folder in self._folders)])

    def _frame_of(self, row: int) -> int:
        if not 0 <= row < len(self):
            raise OutOfRangeError(f"There is no row {row}: {self._name} has {len(self)}.")
        return self._row_frames[row]

    def _cells(self, rows: Sequence[int], schema: Schema) -> Iterator[dict[str, Any]]:
        frame: Frame | None = None
        for index in rows:
            file, sensor = self._frames[self._frame_of(index)], self._sensors[self._row_sensors[index]]
            cells = Key(self._name, file.sequence, file.step, sensor)._asdict()
            if len(schema) > len(cells):
                with reading(self._run.path_of(file)):
                    if frame is None or frame.file != file:
                        frame = Frame(self._run, file)
                    if sensor not in frame.cameras:
                        raise Damage(CHANGED)
                    cells |= self._values(Row(frame, frame.cameras[sensor], self._targets), index, schema)
            yield cells

    def _values(self, row: Row, index: int, schema: Schema) -> dict[str, Any]:
        cells = row.cells(schema)
        if METRICS in schema:
            cells[METRICS] = leftovers.metrics_json(row, self._definitions)
        if EXTRAS not in schema and FILES not in schema:
            return cells
        is_first = index == 0 or self._row_frames[index - 1] != self._row_frames[index]
        others = list(self._kept_frames(index)) if is_first else []
        if EXTRAS in schema:
            cells[EXTRAS] = leftovers.extras_json(row, self._definitions, map(leftovers.whole_frame, others))
        if FILES in schema:
            names = row.frame.custom_files(row.camera)
            for frame in (row.frame, *others) if is_first else ():
                names |= frame.custom_files(None)
            paths = {name: path for name, relative in names.items() if is_file(path := self._run.root / relative)}
            cells[FILES] = side_files.archive(paths) if paths else None
        return cells

    def _kept_frames(self, row: int) -> Iterator[Frame]:
        """The frames without a camera that this row's frame carries."""
        own = self._row_frames[row]
        for index in range(*np.searchsorted(self._keepers, [own, own + 1])):
            if index != own:
                with reading(self._run.path_of(self._frames[index])):
                    kept = Frame(self._run, self._frames[index])
                    check_depth(kept.node.fields)
                yield kept


def _keepers(sequences: Array, row_frames: Array) -> Array:
    """For each frame, the frame whose first row carries it; empty if every frame has a row of its own.

    That is the next frame with a camera, unless only the one before is of the same sequence.
    """
    with_camera = np.unique(row_frames).astype(np.int64)
    if len(with_camera) == len(sequences):
        return np.empty(0, np.int64)
    following = np.searchsorted(with_camera, np.arange(len(sequences)))
    after, before = with_camera.take(following, mode="clip"), with_camera.take(following - 1, mode="clip")
    return np.where((sequences[after] != sequences) & (sequences[before] == sequences), before, after)
