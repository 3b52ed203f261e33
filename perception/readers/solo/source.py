"""A Perception run as a source of captures."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from gtpipe.errors import DataError, OutOfRangeError
from gtpipe.perception.codecs.image_cells import ImageCell, shows_transparency
from gtpipe.perception.io.locations import Location, expect, read_each
from gtpipe.perception.io.source_files import Damage, check_depth, fingerprint_of, printable, reading
from gtpipe.perception.model.captures import Captures, Key, Source
from gtpipe.perception.model.distributed_map import chunks, distributed_map
from gtpipe.perception.model.schema import Schema
from gtpipe.perception.readers.base import ReadOptions
from gtpipe.perception.readers.export_folders import split_of_folder
from gtpipe.perception.readers.solo import extras, side_files
from gtpipe.perception.readers.solo.columns import ALPHA, EXTRAS, FILES, METRICS, plan_columns
from gtpipe.perception.readers.solo.definitions import METADATA
from gtpipe.perception.readers.solo.frames import Frame
from gtpipe.perception.readers.solo.label_tables import LabelTables
from gtpipe.perception.readers.solo.rows import CHANGED, Row
from gtpipe.perception.readers.solo.runs import Run
from gtpipe.perception.readers.solo.scan import Scan
from gtpipe.perception.views.scenes import SCENES_KEY

_FOLDERS_AT_ONCE = 2048


class RunSource(Source):
    """Opening reads every frame's JSON once and keeps a few numbers of each; `read` parses it again."""

    def __init__(self, run: Run, options: ReadOptions) -> None:
        self.format, self._run, self._name, root = run.format, run, printable(run.name), run.root
        scan = Scan(run, options.skip_damaged, options.progress)
        if not scan.row_frames:
            damage = f" {scan.skipped[0].what}: {scan.skipped[0].reason}." if scan.skipped else ""
            raise DataError(f"{root} has no frame with a camera capture that can be read.{damage}")
        self._definitions, self._frames, self._missing_files = scan.definitions, scan.frames, scan.missing_files
        self._row_frames, self._row_sensors, self._sensors = (
            scan.row_frames,
            scan.row_sensors,
            [*scan.sensors],
        )
        self._folders = sorted(scan.folders)

        tables = LabelTables(scan)
        self.schema, self._targets = plan_columns(scan, tables)
        self.notes = [f"{self._name}: {note}" for note in _notes(scan, tables)]
        samples = (sample for pictures in scan.sample_images.values() for sample in pictures)
        if ALPHA in self.schema and not any(shows_transparency(root / name, size) for name, size in samples):
            self.schema = Schema([*self.schema.values(), dataclasses.replace(self.schema[ALPHA], provisional=True)])
        self.warnings = [printable(warning) for warning in scan.troubles.warnings(self._name)]
        self.skipped = scan.skipped
        metadata = scan.definitions.files.get(METADATA, {})
        if scan.is_renumbered and SCENES_KEY not in metadata:
            metadata |= split_of_folder(root, METADATA)
        record: dict[str, Any] = {"format": self.format, "run": self._name, "files": scan.definitions.files}
        stretches = scan.iterations.stretches(scan.frames.sequences)
        if any(sequence != iteration for sequence, iteration in stretches):
            record["iterations"] = stretches
        self.provenance = [record]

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
        own = (folder for folder, _ in itertools.groupby(map(self._run.folder_of, self._frames)))
        parts = chunks(itertools.chain(own, self._folders), len(self._frames), _FOLDERS_AT_ONCE)
        return f"{fingerprint_of(self._run.top_files())} {sum(distributed_map(partial(_summed_hashes, self._run.root), parts))}"

    def _frame_of(self, row: int) -> int:
        if not 0 <= row < len(self):
            raise OutOfRangeError(f"There is no row {row}: {self._name} has {len(self)}.")
        return self._row_frames[row]

    def _frame(self, index: int) -> Frame:
        return Frame(self._run, self._frames[index], self._missing_files[index])

    def _cells(self, rows: Sequence[int], schema: Schema) -> Iterator[dict[str, Any]]:
        frame: Frame | None = None
        for index in rows:
            file, sensor = self._frames[self._frame_of(index)], self._sensors[self._row_sensors[index]]
            cells = Key(self._name, file.sequence, file.step, sensor)._asdict()
            if len(schema) > len(cells):
                with reading(self._run.path_of(file)):
                    if frame is None or frame.file != file:
                        frame = self._frame(self._frame_of(index))
                    if sensor not in frame.cameras:
                        raise Damage(CHANGED)
                    cells |= self._values(Row(frame, frame.cameras[sensor], self._targets), index, schema)
            yield cells

    def _values(self, row: Row, index: int, schema: Schema) -> dict[str, Any]:
        cells = row.cells(schema)
        if METRICS in schema:
            cells[METRICS] = extras.metrics_json(row, self._definitions)
        if EXTRAS not in schema and FILES not in schema:
            return cells
        is_first = index == 0 or self._row_frames[index - 1] != self._row_frames[index]
        others = list(self._kept_frames(index)) if is_first else []
        if EXTRAS in schema:
            cells[EXTRAS] = extras.extras_json(row, self._definitions, map(extras.whole_frame, others))
        if FILES in schema:
            owners = [(row.frame, row.camera), *((frame, None) for frame in (row.frame, *others) if is_first)]
            in_columns = set(map(row.frame.side_file, row.custom_columns))
            paths = {
                name: frame.root / path
                for frame, camera in owners
                for name, path in frame.custom_files(camera).items()
                if path not in in_columns and frame.has_file(path)
            }
            cells[FILES] = side_files.archive(paths) if paths else None
        return cells

    def _kept_frames(self, row: int) -> Iterator[Frame]:
        """The frames without a camera that this row, the first of its frame, carries.

        Each goes to the next frame with a camera, unless only the one before is of the same sequence.
        """
        own, sequences = self._row_frames[row], self._frames.sequences
        before = self._row_frames[row - 1] if row else None
        later = (self._row_frames[each] for each in range(row + 1, len(self)))
        after = next((frame for frame in later if frame != own), None)

        def keeper(index: int, before: int | None, after: int | None) -> int | None:
            if before is None or after is None:
                return own
            return before if sequences[before] == sequences[index] != sequences[after] else after

        for index in range(0 if before is None else before + 1, len(self._frames) if after is None else after):
            if index != own and keeper(index, *((before, own) if index < own else (own, after))) == own:
                with reading(self._run.path_of(self._frames[index])):
                    kept = self._frame(index)
                    check_depth(kept.node.fields)
                yield kept


def _notes(scan: Scan, tables: LabelTables) -> Iterator[str]:
    if names := sorted(tables.numbered_by_name):
        more = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
        yield (
            f"no label table has the semantic class '{names[0]}'{more}. Such classes are numbered by the names seen, "
            "so another run may number them otherwise. Fix the numbers with --classes."
        )
    if unmatched := sum(labeler.unmatched for labeler in scan.labelers.values()):
        yield f"{unmatched:,} boxes have a null label name, so they are of no class."
    if scan.given_ids:
        yield f"{scan.given_ids:,} objects had no instance id, and were given one that matches no other object."


def _summed_hashes(root: Location, folders: Sequence[str]) -> int:
    """A sum does not depend on how the folders are shared out."""
    return sum(int(fingerprint_of([root / folder]), 16) for folder in folders)
