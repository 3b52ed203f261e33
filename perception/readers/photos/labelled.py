"""Photos with objects. All objects lie in one Arrow table, and masks are painted when they are read."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.perception.codecs.decoders import Size
from gtpipe.perception.io.source_files import Damage, reading
from gtpipe.perception.labels import run_lengths
from gtpipe.perception.labels.objects import BOX_FIELDS, VISIBLE, Objects
from gtpipe.perception.labels.overlaps import Overlay
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.kinds import IGNORED, Kind
from gtpipe.perception.model.schema import Column, LabelTable, Schema
from gtpipe.perception.model.tensor_column import LazyTensor
from gtpipe.perception.readers.photos.source import PhotoSource
from gtpipe.perception.readers.photos.survey import SWAPPED_CORNERS, Photo, Survey

OBJECT_FIELDS = pa.schema(
    {"photo": pa.int64(), "label_id": pa.int32()}
    | dict.fromkeys(BOX_FIELDS, pa.float64())
    | dict.fromkeys(("shape", "joints"), pa.large_binary())
)
"""What a reader says of an object: its photo's place in the list, its class, its box, and its mask and keypoints in the
reader's own form, or null. The table may go on with `crowd`, or with the fields of `attributes`."""


class LabelledPhotos(PhotoSource):
    """Photos and their objects. A subclass says how its masks and keypoints are read.

    Args:
        objects: a table with `OBJECT_FIELDS`.
        labels: the name of each label id.
        template: the joints, as in the details of a keypoint column.
    """

    def __init__(
        self,
        survey: Survey,
        photos: Sequence[Photo],
        objects: pa.Table,
        labels: Mapping[int, str],
        label_table: LabelTable = LabelTable.PINNED,
        template: Mapping[str, Any] | None = None,
        columns: Mapping[str, pa.Array] | None = None,
    ) -> None:
        objects = _with_ordered_corners(objects, survey, photos)
        super().__init__(survey, photos, columns)
        owners = objects["photo"].to_numpy()
        self._object_order = np.argsort(owners, kind="stable")
        self._starts = np.searchsorted(owners, np.arange(len(photos) + 1), sorter=self._object_order)
        self._objects = objects.append_column("instance_id", [self._instance_ids(survey, owners)]).combine_chunks()
        self._is_unknown = np.array([photo.labels is None for photo in photos])
        self._label_ids, self._names = pa.array(labels, pa.int32()), pa.array(labels.values(), pa.string())
        self._classes: dict[str, Any] = {"labels": dict(sorted(labels.items())), "label_table": label_table}

        found = [self._labelled(kinds.BOXES2D)]
        if "crowd" in objects.column_names and pc.any(objects["crowd"]).as_py():
            found.append(self._labelled(kinds.CROWDS))
        if "difficult" in objects.column_names:
            found.append(self._labelled(kinds.ATTRIBUTES))
        if objects["shape"].null_count < len(objects):
            found += [*self._mask_columns(), Column.of_kind(kinds.HIERARCHY.name, kinds.HIERARCHY)]
        if template:
            found.append(self._labelled(kinds.KEYPOINTS, details={"template": template}))
        self._add_columns(found)

    def _add_columns(self, columns: Sequence[Column]) -> None:
        plain = [column for name, column in self.schema.items() if name in self._plain.column_names]
        self.schema = Schema([*(each for each in self.schema.values() if each not in plain), *columns, *plain])

    def _labelled(self, kind: Kind, **fields: Any) -> Column:
        return Column.of_kind(kind.name, kind, self._size[0], self._size[1], **self._classes, **fields)

    def _mask_columns(self) -> list[Column]:
        return [self._labelled(kinds.INSTANCE, objects=kinds.INSTANCES.name), self._labelled(kinds.INSTANCES)]

    def _instance_ids(self, survey: Survey, owners: Array) -> Array:
        """Number each photo's objects from 1, unless an export lists the ids that they had."""
        ids = np.arange(1, len(owners) + 1) - self._starts[owners[self._object_order]]
        for place, photo in enumerate(self._photos if survey.export.summary else ()):
            line, own = survey.export.of(photo.name), ids[self._starts[place] : self._starts[place + 1]]
            stated = [id_ for id_ in (line and line.instance_ids) or () if id_ and 0 < id_ < 2**31]
            if len(set(stated)) == len(stated) == len(own):
                own[:] = stated
        in_table = np.empty(len(ids), np.int32)
        in_table[self._object_order] = ids
        return in_table

    def _edges(self, shape: bytes, size: Size) -> Array:
        """An object's mask, as `run_lengths` gives it: by default from the doubles of a polygon. Raises Damage."""
        return run_lengths.of_centres_in(np.frombuffer(shape).reshape(-1, 2), size)

    def _points(self, joints: bytes, label_id: int) -> Array:
        """An object's x, y and state for each joint of the template. Raises Damage."""
        raise NotImplementedError

    def _labels(self, places: Array, columns: Sequence[Column]) -> dict[str, Any]:
        objects = self._objects_of(places)
        is_crowd = objects["crowd"] if "crowd" in self._objects.column_names else np.zeros(objects.count, bool)
        overlay = functools.cache(lambda row: functools.cache(functools.partial(self._overlay, places, objects, row)))
        values: dict[str, Any] = {}
        for column in columns:
            if column.kind in (kinds.BOXES2D, kinds.ATTRIBUTES, kinds.CROWDS):
                values[column.name] = as_kind(objects.take(is_crowd == (column.kind == kinds.CROWDS)), column.kind)
            elif column.kind == kinds.KEYPOINTS:
                values[column.name] = self._keypoints(places, objects.take(_has(objects, "joints") & ~is_crowd), column)
            else:
                masked = objects.take(_has(objects, "shape"))
                # Of a photo whose objects have only boxes, the mask is unknown.
                lacks_mask = objects.is_null | ((masked.lengths == 0) & (objects.lengths > 0))
                rows = [None if lacks else row for row, lacks in enumerate(lacks_mask.tolist())]
                if column.kind == kinds.INSTANCES:
                    listed = objects.take(_has(objects, "shape") & ~is_crowd)
                    values[column.name] = as_kind(Objects(listed.items, listed.offsets, lacks_mask), column.kind)
                elif column.kind == kinds.HIERARCHY:
                    records = [None if row is None else overlay(row)().hierarchy for row in rows]
                    values[column.name] = pa.array(records, column.kind.arrow_type)
                else:
                    values[column.name] = [
                        None if row is None else self._mask(places[row], _in_row(objects, row), overlay(row))
                        for row in rows
                    ]
        return values

    def _objects_of(self, places: Array) -> Objects:
        """The objects of these photos, with every field of the table and their `label`."""
        lengths = self._starts[places + 1] - self._starts[places]
        offsets = np.append(0, np.cumsum(lengths))
        rows = np.arange(offsets[-1]) + np.repeat(self._starts[places] - offsets[:-1], lengths)
        table = self._objects.take(self._object_order[rows])
        table = table.append_column("label", self._names.take(pc.index_in(table["label_id"], self._label_ids)))
        items = pa.StructArray.from_arrays([each.combine_chunks() for each in table.columns], table.column_names)
        return Objects(items, offsets, self._is_unknown[places])

    def _overlay(self, places: Array, objects: Objects, row: int) -> Overlay:
        photo, own = self._photos[places[row]], _in_row(objects, row)
        shapes = zip(own.field("instance_id").to_pylist(), own.field("shape").to_pylist(), strict=True)
        with _reading_labels(photo):
            return Overlay(photo.size, {id_: self._edges(shape, photo.size) for id_, shape in shapes if shape})

    def _mask(self, place: int, objects: pa.StructArray, overlay: Callable[[], Overlay]) -> LazyTensor:
        def paint() -> Array:
            ids = overlay().ids()
            # An object without a mask is somewhere in its box, so no pixel there is known to be background.
            for each in objects.filter(objects.field("shape").is_null()).to_pylist():
                x, y, width, height = np.nan_to_num([each[name] for name in BOX_FIELDS])
                left, top, right, bottom = np.round([x, y, x + width, y + height]).clip(0, max(ids.shape)).astype(int)
                window = ids[top:bottom, left:right]
                window[window == 0] = IGNORED
            return ids

        return LazyTensor.loading(self._photos[place].size, paint)

    def _keypoints(self, places: Array, posed: Objects, column: Column) -> pa.Array:
        count = len(column.details["template"]["keypoints"])
        table = np.zeros((posed.count, count, 3))
        fields = posed.owners.tolist(), posed.items.field("joints").to_pylist(), posed["label_id"].tolist()
        for at, (row, joints, label_id) in enumerate(zip(*fields, strict=True)):
            with _reading_labels(self._photos[places[row]]):
                table[at] = self._points(joints, label_id)
        is_labelled = (table[..., 2] > 0) & np.isfinite(table).all(axis=2)
        is_posed = np.asarray(is_labelled.any(axis=1))
        x, y, states = np.where(is_labelled[..., None], table, 0)[is_posed].reshape(-1, 3).T
        assert column.kind.arrow_type
        lists = column.kind.arrow_type.value_type.field("points").type
        indices, states = np.arange(len(x), dtype=np.int32) % count, np.ceil(states).clip(0, VISIBLE).astype(np.int32)
        no_positions = pa.nulls(len(x), lists.value_type.field("position").type)
        points = pa.StructArray.from_arrays([indices, x, y, states, no_positions], type=lists.value_type)
        offsets = np.arange(0, len(x) + 1, count, dtype=np.int32)
        return as_kind(posed.take(is_posed), column.kind, points=pa.ListArray.from_arrays(offsets, points))


@contextlib.contextmanager
def _reading_labels(photo: Photo) -> Iterator[None]:
    """Blame a photo's labels for damage inside the block. One file may hold those of many photos."""
    assert photo.labels
    with reading(photo.labels):
        try:
            yield
        except Damage as damage:
            raise Damage(f"an object of {photo.name} cannot be read: {damage}") from None


def _with_ordered_corners(objects: pa.Table, survey: Survey, photos: Sequence[Photo]) -> pa.Table:
    """Turn around each box that has a negative side, as one that was drawn from its far corner may."""
    is_swapped = pc.or_(pc.less(objects["width"], 0), pc.less(objects["height"], 0))
    if not (owners := objects["photo"].filter(is_swapped).to_pylist()):
        return objects
    for place in owners:
        survey.warnings.add(SWAPPED_CORNERS, photos[place].name)
    for start, side in ("x", "width"), ("y", "height"):
        least = pc.add(objects[start], pc.min_element_wise(objects[side], 0))
        for name, values in (start, least), (side, pc.abs(objects[side])):
            objects = objects.set_column(objects.column_names.index(name), name, values)
    return objects


def _has(objects: Objects, field: str) -> Array:
    return np.asarray(objects.items.field(field).is_valid())


def _in_row(objects: Objects, row: int) -> pa.StructArray:
    return objects.items[objects.offsets[row] : objects.offsets[row + 1]]


def as_kind(objects: Objects, kind: Kind, **given: pa.Array) -> pa.Array:
    """The objects as a column of a kind. Its fields are theirs, or those given, or else null."""
    assert kind.arrow_type
    record, items = kind.arrow_type.value_type, objects.items
    held = dict(zip(items.type.names, items.flatten(), strict=True)) | given
    fields = [held[each.name] if each.name in held else pa.nulls(len(items), each.type) for each in record]
    return objects.with_items(pa.StructArray.from_arrays(fields, type=record)).to_arrow()


def template_of(names: Sequence[str], bones: Sequence[tuple[int, int]] = ()) -> dict[str, Any]:
    """The template of a keypoint column, for joints that are counted from 0."""
    return {
        "keypoints": [{"label": name, "index": index} for index, name in enumerate(names)],
        "skeleton": [{"joint1": one, "joint2": other} for one, other in bones],
    }


def numbered_joints(count: int) -> list[str]:
    """Names for joints that have none. They have the count in them, since a merge matches joints by name."""
    return [f"joint_{index}_of_{count}" for index in range(count)]
