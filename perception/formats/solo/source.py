"""A SOLO run as a source of captures."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from gtpipe.errors import DataError, OutOfRangeError
from gtpipe.perception.captures import Captures, Key, Progress, Source
from gtpipe.perception.element_type import Array
from gtpipe.perception.formats.fields import JsonObject
from gtpipe.perception.formats.files import Damage, fingerprint_of, reading
from gtpipe.perception.formats.images import shows_transparency
from gtpipe.perception.formats.solo import leftovers
from gtpipe.perception.formats.solo.columns import ALPHA, EXTRAS, METRICS, plan_columns
from gtpipe.perception.formats.solo.definitions import TOP_FILES, find_top_file
from gtpipe.perception.formats.solo.frames import Frame
from gtpipe.perception.formats.solo.rows import CHANGED, Row
from gtpipe.perception.formats.solo.scan import Scan
from gtpipe.perception.schema import Schema


class SoloSource(Source):
    """Opening reads every frame's JSON once and keeps a few numbers of each; `read` parses it again."""

    format = "solo"

    def __init__(
        self, path: str | os.PathLike[str], *, skip_damaged: bool = False, progress: Progress | None = None
    ) -> None:
        # Not resolved: a run is called what its user calls it, even through a link.
        self._root = root = Path(os.path.abspath(path))  # noqa: PTH100
        self._run = _printable(root.name)
        scan = Scan(root, skip_damaged, progress)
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
        self.warnings = [_printable(warning) for warning in scan.troubles.warnings(self._run)]
        self.skipped = scan.skipped
        self.provenance = [{"format": self.format, "run": self._run, "files": scan.definitions.files}]

    def __len__(self) -> int:
        return len(self._row_frames)

    def read(self, rows: Sequence[int], columns: Sequence[str]) -> Captures:
        schema = self.schema.select(columns)
        cells = list(self._cells(rows, schema))
        arrow_schema = schema.records_schema()
        # One conversion for all columns: each call into Arrow hands the GIL over and has to win it back.
        records = pa.array(cells, pa.struct(arrow_schema))
        tensors = {name: [row.get(name) for row in cells] for name in schema if schema[name].is_tensor}
        return Captures(pa.Table.from_struct_array(records), tensors)

    def fingerprint(self) -> str:
        tops = (find_top_file(self._root, name) for name in TOP_FILES)
        return fingerprint_of([*filter(None, tops), *(self._root / folder for folder in self._folders)])

    def _cells(self, rows: Sequence[int], schema: Schema) -> Iterator[dict[str, Any]]:
        frame: Frame | None = None
        for index in rows:
            if not 0 <= index < len(self):
                raise OutOfRangeError(f"There is no row {index}: {self._run} has {len(self)}.")
            file, sensor = self._frames[self._row_frames[index]], self._sensors[self._row_sensors[index]]
            with reading(self._root / str(file)):
                if frame is None or frame.file != file:
                    frame = Frame(self._root, file)
                if sensor not in frame.cameras:
                    raise Damage(CHANGED)
                row = Row(frame, frame.cameras[sensor], self._targets)
                cells = Key(self._run, file.sequence, file.step, sensor)._asdict() | row.cells(schema)
                if METRICS in schema:
                    cells[METRICS] = leftovers.metrics_json(row, self._definitions)
                if EXTRAS in schema:
                    cells[EXTRAS] = leftovers.extras_json(row, self._definitions, self._kept_frames(index))
            yield cells

    def _kept_frames(self, row: int) -> Iterator[JsonObject]:
        """The frames without a camera that this row carries."""
        own = self._row_frames[row]
        if len(self._keepers) == 0 or (row > 0 and self._row_frames[row - 1] == own):
            return
        for index in range(*np.searchsorted(self._keepers, [own, own + 1])):
            if index != own:
                with reading(self._root / str(self._frames[index])):
                    kept = leftovers.whole_frame(Frame(self._root, self._frames[index]))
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


def _printable(text: str) -> str:
    """A file name need not be Unicode, but a key and a message must."""
    return text.encode(errors="replace").decode()
