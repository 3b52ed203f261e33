"""The source that every renderer's reader opens."""

import dataclasses
import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from gtpipe.errors import DataError, OutOfRangeError
from gtpipe.perception.codecs import image_tensors
from gtpipe.perception.io.locations import absolute, expect, read_each
from gtpipe.perception.io.source_files import DamagedFileError, fingerprint_of, printable
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Captures, Key, Skipped, Source
from gtpipe.perception.model.column_names import ALPHA, BACKWARD_FLOW, METRICS, RGB
from gtpipe.perception.model.distributed_map import chunks, distributed_map
from gtpipe.perception.model.schema import KEYS, Column, LabelTable, Schema
from gtpipe.perception.model.tensor_column import TensorColumn
from gtpipe.perception.readers.base import ReadOptions
from gtpipe.perception.readers.renderers.run import Frame, Run, Scan
from gtpipe.perception.views.splits import PART_KEY

_TENSORS = kinds.RGB, kinds.ALPHA, kinds.INSTANCE, kinds.SEMANTIC, kinds.DEPTH, kinds.RANGE, kinds.NORMAL, kinds.FLOW
_RECORDS = kinds.BOXES2D, kinds.BOXES3D, kinds.INSTANCES, kinds.OCCLUSION, kinds.HIERARCHY, kinds.CAMERA
_KINDS = {
    **{kind.name: kind for kind in _TENSORS},
    BACKWARD_FLOW: kinds.FLOW,
    **{kind.name: kind for kind in _RECORDS},
    METRICS: kinds.JSON,
}
"""The columns that a run may have, in their order."""
_LABELLED = kinds.INSTANCE, kinds.SEMANTIC, kinds.BOXES2D, kinds.BOXES3D, kinds.INSTANCES
_PARTS_AT_ONCE = 256


class RenderedSource(Source):
    """A run of another renderer. Opening lists its frames and classes, and `read` goes to the files of each column."""

    def __init__(self, run: Run, options: ReadOptions) -> None:
        self.format, self._run, self._name = run.format, run, printable(absolute(run.root).name)
        scan = _scanned(run, options)
        self._frames, self.skipped = scan.frames, scan.skipped
        self.schema = Schema(self._columns(frozenset().union(*{frame.columns for frame in scan.frames})))
        self._warn_of_gaps(scan)
        if run.labels and not run.numbers_classes:
            scan.notes.add(
                "classes are numbered by the names seen, so another run may number them otherwise. "
                "Fix the numbers with `classes=`."
            )
        self.notes = [printable(f"{self._name}: {note}") for note in sorted(scan.notes)]
        self.warnings = [printable(warning) for warning in scan.warnings.messages(self._name)]
        split = {PART_KEY: {"name": name}} if (name := run.split()) else {}
        self.provenance = [{"format": self.format, "run": self._name} | split]

    def __len__(self) -> int:
        return len(self._frames)

    def read(self, rows: Sequence[int], columns: Sequence[str]) -> Captures:
        if outside := [row for row in rows if not 0 <= row < len(self)]:
            raise OutOfRangeError(f"There is no row {outside[0]}: {self._name} has {len(self):,}.")
        schema, frames = self.schema.select(columns), [self._frames[row] for row in rows]
        if wanted := frozenset(schema).difference(KEYS):
            values = list(read_each(self._run.root, functools.partial(self._values, wanted), frames))
        else:
            values = list(map(self._key, frames))
        tensors = {name: [row.get(name) for row in values] for name in schema if schema[name].is_tensor}
        for name, column in tensors.items():
            expect(self._run.root, (tensor.path for tensor in column if tensor and tensor.path), name)
        return Captures(
            pa.Table.from_struct_array(pa.array(values, pa.struct(schema.records_schema()))),
            {name: TensorColumn.of(column) for name, column in tensors.items()},
        )

    def fingerprint(self) -> str:
        return fingerprint_of(dict.fromkeys(self._run.files(self._frames)))

    def _key(self, frame: Frame) -> dict[str, Any]:
        return Key(self._name, frame.sequence, frame.step, printable(frame.sensor))._asdict()

    def _values(self, wanted: frozenset[str], frame: Frame) -> dict[str, Any]:
        capture, names, values = self._run.capture(frame), wanted & frame.columns, self._key(frame)
        if names & {RGB, ALPHA} and (file := capture.image_file()) and frame.size:
            if {RGB, ALPHA} <= names:
                values[RGB], values[ALPHA] = image_tensors.rgb_and_alpha(file, frame.size)
            elif RGB in names:
                values[RGB] = image_tensors.rgb(file, frame.size)
            else:
                values[ALPHA] = image_tensors.alpha(file, frame.size)
        values |= {name: getattr(capture, name)() for name in _KINDS if name in names and name not in values}
        if METRICS in names:
            values[METRICS] = json.dumps(values[METRICS], separators=(",", ":"))
        return values

    def _columns(self, names: frozenset[str]) -> Iterator[Column]:
        sizes = {frame.size for frame in self._frames if frame.size}
        height, width = (each.pop() if len(each) == 1 else None for each in ({s[at] for s in sizes} for at in (0, 1)))
        for name, kind in _KINDS.items():
            if name not in names:
                continue
            column = Column.of_kind(name, kind, height, width)
            if kind in _LABELLED:
                column = dataclasses.replace(column, labels=self._run.labels, label_table=LabelTable.SEEN)
            if kind == kinds.INSTANCE:
                listing = kinds.INSTANCES.name if kinds.INSTANCES.name in names else None
                details = {} if self._run.has_exact_masks else {kinds.APPROXIMATE: True}
                column = dataclasses.replace(column, objects=listing, details=details)
            yield dataclasses.replace(column, provisional=True) if name == ALPHA and self._looks_opaque() else column

    def _looks_opaque(self) -> bool:
        """Whether the first and the last image file that may have an alpha are opaque."""
        frames = [frame for frame in self._frames if ALPHA in frame.columns]
        ends = ((self._run.capture(frame).image_file(), frame.size) for frame in (frames[0], frames[-1]))
        return all(file and size and not image_tensors.shows_transparency(file, size) for file, size in ends)

    def _warn_of_gaps(self, scan: Scan) -> None:
        """Warn of the columns that a capture lacks, though another of its camera has them."""
        usual: dict[str, frozenset[str]] = {}
        for sensor, columns in {(frame.sensor, frame.columns) for frame in self._frames}:
            usual[sensor] = usual.get(sensor, frozenset()) | columns - {ALPHA, METRICS}
        for frame in self._frames:
            if lacking := usual[frame.sensor] - frame.columns - frame.complete_without:
                where = f"{', '.join(sorted(lacking))} of sequence {frame.sequence}, step {frame.step}"
                scan.warnings.add("files are missing, so these values are null", where)


def _scanned(run: Run, options: ReadOptions) -> Scan:
    scan, done = Scan(), 0
    parts = run.parts(scan)
    scan_some = functools.partial(_scan_parts, run, options.skip_damaged)
    for count, found in distributed_map(scan_some, chunks(parts, len(parts), _PARTS_AT_ONCE)):
        scan.absorb(found)
        done += count
        options.report("Scanning", done, len(parts))
    if not scan.frames:
        damage = f" {scan.skipped[0].what}: {scan.skipped[0].reason}." if scan.skipped else ""
        left_out = "".join(f" {note[0].upper()}{note[1:]}" for note in sorted(scan.notes))
        raise DataError(f"{run.root} has no frame that can be read.{damage}{left_out}")
    # Frames that share their sets take a tenth of the memory.
    shared = {frame.columns: frame.columns for frame in scan.frames}
    scan.frames = sorted((each._replace(columns=shared[each.columns]) for each in scan.frames), key=lambda f: f[:3])
    run.conclude(scan)
    return scan


def _scan_parts(run: Run, skip_damaged: bool, parts: Sequence[Any]) -> tuple[int, Scan]:
    def scan_one(part: Any) -> Scan:
        found = Scan()
        try:
            run.scan(part, found)
        except DamagedFileError as error:
            if not skip_damaged:
                raise
            return Scan(skipped=[Skipped(str(error.path), error.cause)])
        return found

    scan = Scan()
    for found in read_each(run.root, scan_one, parts):
        scan.absorb(found)
    return len(parts), scan
