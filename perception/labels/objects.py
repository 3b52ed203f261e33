"""The objects of a label column, for one capture or a batch, and the join of such columns on instance id."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.perception.labels.axes import OPENCV, Axes
from gtpipe.perception.labels.geometry import box_corners
from gtpipe.perception.labels.keys import first_places, is_among, object_keys, owners_and_ids
from gtpipe.perception.labels.records import RecordLists, field_of, mapped
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.kinds import Kind
from gtpipe.perception.model.schema import Column
from gtpipe.perception.model.values import arrow_view

BOX_FIELDS = "x", "y", "width", "height"
HIDDEN, VISIBLE = 1, 2
"""The states of a keypoint that is behind something, and of one that the camera sees. An unlabelled one has 0."""


class Objects(RecordLists):
    """The objects that one column lists. Arrays have a row for each object, and `owners` gives its capture."""

    @classmethod
    def of_keys(cls, keys: Array, count: int) -> Self:
        """Objects that have only an id, in `count` captures, from their ascending keys."""
        owners, ids = owners_and_ids(keys)
        items = pa.StructArray.from_arrays([arrow_view(ids.astype(np.int32), pa.int32())], ["instance_id"])
        return cls(items, np.searchsorted(owners, np.arange(count + 1)), np.zeros(count, bool))

    @property
    def ids(self) -> Array:
        return self["instance_id"]

    @functools.cached_property
    def keys(self) -> Array:
        """One number for each object, which is the same in every column of the batch."""
        return object_keys(self.owners, self.ids)

    def with_fields(self, **fields: Array | pa.Array | None) -> Self:
        changed = super().with_fields(**fields)
        if "keys" in vars(self) and "instance_id" not in fields:
            changed.keys = self.keys
        return changed

    def find(self, keys: Array) -> Array:
        """The position of the object with each key, or -1."""
        return first_places(self.keys, keys)

    def without(self, keys: Array) -> Self:
        """The objects whose keys are not among these."""
        return self.take(~is_among(self.keys, keys)) if len(keys) else self

    def identified(self) -> Self:
        """The objects that have an id. Only a damaged dataset has others."""
        ids = field_of(self.items, "instance_id")
        return self.take(np.asarray(ids.is_valid())) if ids.null_count else self

    def names(self, column: Column) -> pa.Array:
        """Each object's class: the column's name for its label id, or else its own label, or else null."""
        names = mapped(field_of(self.items, "label_id"), column.labels, pa.string())
        return pc.coalesce(names, field_of(self.items, "label")) if names.null_count else names

    @property
    def boxes(self) -> Array:
        """The 2D boxes as (N, 4): x, y, width and height."""
        return np.array([self[name] for name in BOX_FIELDS]).T

    @property
    def poses(self) -> tuple[Array, Array, Array]:
        """The translations, sizes and rotations of 3D boxes."""
        return self.vectors("translation", 3), self.vectors("size", 3), self.vectors("rotation", 4)

    def corners(self, axes: Axes) -> Array:
        """The corners of 3D boxes that are given in `axes`, as (N, 8, 3) in OpenCV's convention."""
        return np.multiply(box_corners(*self.poses), axes.signs_to(OPENCV))

    def as_kind(self, kind: Kind, *fields: Array | pa.Array) -> Self:
        """The same ids and labels, followed by the other fields of `kind`."""
        assert kind.arrow_type
        named = [field_of(self.items, name) for name in ("instance_id", "label_id", "label")]
        return self.with_items(pa.StructArray.from_arrays([*named, *fields], type=kind.arrow_type.value_type))


def descendants(hierarchy: Iterable[Mapping[str, Any]] | None) -> dict[int, list[int]]:
    """For each parent in a cell of a `hierarchy` column: its children, theirs, and so on. A cycle is cut."""
    children: dict[int, set[Any]] = {
        each["instance_id"]: set(each["children"] or ()) - {None} for each in hierarchy or ()
    }
    found = {}
    for parent in children:
        family, waiting = {parent}, [parent]
        while waiting:
            new = children.get(waiting.pop(), set()) - family
            family |= new
            waiting += new
        found[parent] = sorted(family - {parent})
    return found
