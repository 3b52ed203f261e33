"""The source that every reader of photos opens: their keys, splits and images."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.errors import DataError, OutOfRangeError
from gtpipe.perception.codecs import image_tensors
from gtpipe.perception.io.locations import expect
from gtpipe.perception.io.source_files import fingerprint_of, printable
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Captures, Source
from gtpipe.perception.model.column_names import FILE
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.provenance import OUTLINES_KEY
from gtpipe.perception.model.schema import KEYS, Column, Schema
from gtpipe.perception.model.tensor_column import TensorColumn
from gtpipe.perception.readers.photos.files import USUAL_SPLITS
from gtpipe.perception.readers.photos.keys import key_of
from gtpipe.perception.readers.photos.survey import Photo, Survey
from gtpipe.perception.views.splits import ANYTHING, PHOTOS, SHOWS_KEY, SPLIT, TRAIN

UNLISTED = "unlisted"
"""The split of a photo that has none, where others have."""


class PhotoSource(Source):
    """Photos without labels.

    Args:
        columns: further text or integer columns, with a value for each photo.
    """

    format = "photos"

    def __init__(self, survey: Survey, photos: Sequence[Photo], columns: Mapping[str, pa.Array] | None = None) -> None:
        if not photos:
            damage = f" {survey.skipped[0].what}: {survey.skipped[0].reason}." if survey.skipped else ""
            raise DataError(f"{survey.root} has no image that can be read.{damage}")
        self._photos, self._root, self._files = photos, survey.root, [*survey.files, *survey.folders.listed]
        self.skipped, self.notes = survey.skipped, [f"{survey.name}: {note}" for note in survey.notes]
        self.warnings = list(map(printable, survey.warnings.messages(survey.name)))

        keys, splits = _keys_and_splits(survey, photos)
        self._order = np.asarray(pc.sort_indices(keys, [(name, "ascending") for name in KEYS]), np.int64)
        plain = {FILE: pa.array([printable(photo.name) for photo in photos]), **(columns or {})}
        described = [
            Column(name, kinds.TEXT if own.type == pa.string() else kinds.INTEGER) for name, own in plain.items()
        ]
        if splits is not None:
            plain[SPLIT] = splits
            described.append(Column(SPLIT, kinds.TEXT, details=_split_details(splits)))
        self._plain = pa.table(dict(zip(KEYS, keys.columns, strict=True)) | plain)
        sizes = {photo.size for photo in photos}
        self._size: tuple[int | None, int | None] = sizes.pop() if len(sizes) == 1 else (None, None)
        self.schema = Schema([Column.of_kind("rgb", kinds.RGB, *self._size), *described])
        runs = pc.unique(keys["run"]).to_pylist()
        scenes = [each for each in survey.export.listed("scenes", dict) if each.get("run") in runs]
        facts: dict[str, Any] = {SHOWS_KEY: ANYTHING if scenes else PHOTOS}
        if applied := survey.export.listed(OUTLINES_KEY, dict):
            facts[OUTLINES_KEY] = applied
        self.provenance = [*({"format": self.format, "run": run, **facts} for run in runs), *scenes]

    def __len__(self) -> int:
        return len(self._order)

    def fingerprint(self) -> str:
        return fingerprint_of(self._files)

    def read(self, rows: Sequence[int], columns: Sequence[str]) -> Captures:
        if outside := [row for row in rows if not 0 <= row < len(self)]:
            raise OutOfRangeError(f"There is no row {outside[0]}: {self._root.name} has {len(self):,}.")
        schema, places = self.schema.select(columns), self._order[np.asarray(rows, np.int64)]
        plain = self._plain.select([name for name in schema if name in self._plain.column_names]).take(places)
        values = dict(zip(plain.column_names, plain.columns, strict=True))
        if "rgb" in schema:
            photos = map(self._photos.__getitem__, places.tolist())
            values["rgb"] = [each.folder and image_tensors.photo(each.folder / each.name, each.size) for each in photos]
            expect(self._root, (each.path for each in values["rgb"] if each), "rgb")
        if others := [column for name, column in schema.items() if name not in values]:
            values |= self._labels(places, others)
        records = schema.records_schema()
        return Captures(
            pa.Table.from_arrays([values[name] for name in records.names], schema=records),
            {name: TensorColumn.of(values[name]) for name in schema if schema[name].is_tensor},
        )

    def _labels(self, places: Array, columns: Sequence[Column]) -> dict[str, Any]:
        """The values of the other columns for the photos at these places."""
        raise NotImplementedError


def _keys_and_splits(survey: Survey, photos: Sequence[Photo]) -> tuple[pa.Table, pa.Array | None]:
    keys: dict[tuple[str, int, int, str], None] = {}
    splits, last_steps = [], dict[tuple[str, int, int, str], int]()
    runs = functools.cache(lambda split: f"{survey.name}/{split}" if split else survey.name)
    for photo in photos:
        split = photo.split or survey.split
        if line := survey.export.of(photo.name):
            key = line.run, line.sequence, line.step, line.sensor
            # The layout says if a photo was moved since, but cannot say that its split has a name such as `dev`.
            split = split if split and line.split in USUAL_SPLITS else line.split
        else:
            key = runs(split), *key_of(photo.name), ""
        # Only an image that is listed twice, or under names that differ just in letter case, finds its key taken.
        first = key
        while key in keys:
            last_steps[first] = last_steps.get(first, first[2]) + 1
            key = first[0], first[1], last_steps[first], first[3]
        keys[key] = None
        splits.append(split)
    table = pa.table(list(zip(*keys, strict=True)), schema=Schema(()).records_schema())
    # An export of a source without splits has everything in train.
    stated = survey.export.summary.get("splits")
    if not any(splits) or (type(stated) is dict and list(stated) == [TRAIN] and set(splits) == {TRAIN}):
        return table, None
    return table, pa.array([split or UNLISTED for split in splits])


def _split_details(splits: pa.Array) -> dict[str, Any]:
    """The shares, by which a merge puts a copy of a photo in that photo's split."""
    counts = {each["values"]: each["counts"] for each in pc.value_counts(splits).to_pylist()}
    counts.pop(UNLISTED, None)
    shares = {name: count / sum(counts.values()) for name, count in counts.items()}
    return {"shares": shares} if TRAIN in shares and len(shares) > 1 else {}
