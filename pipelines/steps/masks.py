"""Steps that make boxes and other masks from a mask."""

import dataclasses
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.errors import DataError, PipelineError
from gtpipe.perception.labels.keys import first_places, object_keys
from gtpipe.perception.labels.objects import Objects
from gtpipe.perception.labels.records import mapped
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array, ElementType
from gtpipe.perception.model.links import share_a_camera
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.steps.declaration import BuiltInStep, setting
from gtpipe.pipelines.trace import (
    GROUP,
    NOTHING,
    Entry,
    Flow,
    Host,
    fed,
    per_channel,
    read_pixels,
    write_pixels,
)
from gtpipe.pipelines.trace.expressions import look_up
from gtpipe.pipelines.trace.host import ObjectLists, trimmed
from gtpipe.pipelines.transforms.geometry.warp_chain import WarpChain
from gtpipe.pipelines.transforms.mask_statistics import MaskStatistics, Relatives, TracedMask, relatives_of, tightened
from gtpipe.pipelines.transforms.objects import boxes_of
from gtpipe.sentis.enums import DataType

MOST_PLANES = 4096
_UNKNOWN = -1
_NO_ID = -(2**31)
_MASK_HELP = "The instance mask. By default, the only one."


class SemanticFromInstance(BuiltInStep, name="semantic_from_instance"):
    """Make a semantic mask from the instance mask and the classes of its objects.

    A pixel gets its object's label id. As 0 is the background, all ids go up by one if a label has id 0. A pixel of an
    object that is not listed gets -1.
    """

    input: str | None = setting(_MASK_HELP, default=None)
    output: str = setting("The column to write.", default="semantic")

    def apply(self, flow: Flow) -> None:
        mask = flow.pick(self.input, kinds.INSTANCE)
        listed = TracedMask(flow, mask).listing()
        if not listed.labels:
            raise PipelineError(f"The objects of '{mask.name}' have no labels. A legacy run gets them from its boxes.")
        shift = max(0, 1 - min(listed.labels))

        def pairs(objects: Objects) -> tuple[Array, Array]:
            return objects.keys, np.nan_to_num(objects["label_id"] + shift, nan=_UNKNOWN)

        ids = read_pixels(flow, mask, DataType.INT)
        classes = look_up(ids, Host(pairs, WarpChain.of(flow, listed.name).objects), ids.where(ids <= 0, _UNKNOWN))
        labels = {number + shift: name for number, name in listed.labels.items()}
        column = _of_objects(flow, mask, listed, flow.output_name(self.output), kinds.SEMANTIC, labels=labels)
        write_pixels(flow, classes, column, flow.size_of(mask))


class OneHot(BuiltInStep, name="one_hot"):
    """Turn a semantic mask into one binary plane for each class, Byte (C, H, W).

    Plane c is 1 where the class id is c, and plane 0 is the background. A pixel with any other id, such as an ignore
    value, is 0 in every plane.
    """

    input: str | None = setting("The semantic mask. By default, the only one.", default=None)
    output: str = setting("The column to write.", default="one_hot")
    count: int | None = setting(
        "The number of planes. By default, the highest id plus 1.", default=None, least=1, most=MOST_PLANES
    )

    def apply(self, flow: Flow) -> None:
        mask = flow.pick(self.input, kinds.SEMANTIC)
        needed = 1 + max(mask.labels, default=0)
        if needed > (self.count or MOST_PLANES):
            raise PipelineError(
                f"'{mask.name}' has the id {needed - 1}, past {self.count or MOST_PLANES} planes. "
                "Renumber its classes with 'remap_labels'."
            )
        if not (mask.labels or self.count):
            raise PipelineError(f"'{mask.name}' has no table of labels, so set 'count'.")
        ignored = mask.details.get(kinds.IGNORED_IDS, ())
        ids = (_NO_ID if id_ in ignored else id_ for id_ in range(self.count or needed))
        planes = read_pixels(flow, mask, DataType.INT) == per_channel(*ids)
        column = Column(flow.output_name(self.output), kinds.MAP, dims=kinds.CHANNELS_FIRST, camera=mask.camera)
        column = dataclasses.replace(column, labels=mask.labels, label_table=mask.label_table, derived_from=mask.name)
        write_pixels(flow, planes, column, flow.size_of(mask), ElementType.BYTE)


class InstanceMasks(BuiltInStep, name="instance_masks"):
    """Make one binary mask for each object, Byte (K, H, W), in the order of the boxes, as Mask R-CNN wants them.

    A parent's mask takes in its children. With `count`, every capture has that many planes, the last ones empty, so
    that `batches` can stack them. Put this step after geometric steps and filters, which its result cannot follow.
    """

    input: str | None = setting(_MASK_HELP, default=None)
    objects: str | None = setting("The list of objects. By default the 2D boxes, or else the mask's own.", default=None)
    output: str = setting("The column to write.", default="masks")
    count: int | None = setting(
        "The number of planes. By default, one for each object.", default=None, least=1, most=MOST_PLANES
    )

    def apply(self, flow: Flow) -> None:
        mask = flow.pick(self.input, kinds.INSTANCE)
        traced = TracedMask(flow, mask)
        if self.objects is not None:
            listed = flow.pick(self.objects, *kinds.OBJECT_LISTS, setting="objects")
        else:
            listed = boxes_of(flow, mask, "objects") or traced.listing()
        objects = flow.objects(listed.name)
        ids = NOTHING if flow.lacks(listed.name) else Host(self._ids, objects)
        pixels = read_pixels(flow, mask, DataType.INT)
        if traced.has_hierarchy:
            # Each capture's painted ids are numbered from 1, and each plane has a table of the numbers that it shows.
            members = Host(_members, ids, relatives_of(flow, mask))
            tables = fed(Host(lambda found: found[1], members), [self.count, None], DataType.INT)
            planes = tables.apply("gather", look_up(pixels, Host(lambda found: found[0], members), 0), 1)
        else:
            planes = pixels == fed(ids, [self.count], DataType.INT)[:, None, None]
        column = Column(flow.output_name(self.output), kinds.TENSOR, dims=kinds.CHANNELS_FIRST, objects=listed.name)
        write_pixels(
            flow,
            planes,
            dataclasses.replace(column, camera=mask.camera, derived_from=mask.name),
            None,
            ElementType.BYTE,
        )
        if self.count is None:
            entry, lengths = flow.entry(column.name), Host(lambda each: each.lengths, objects)
            flow.put(Entry(entry.column, Host(trimmed, entry.value, lengths, GROUP, axis=0, dtype=np.uint8)))

    def _ids(self, objects: Objects) -> Array:
        most = int(objects.lengths.max())
        if most > (self.count or MOST_PLANES):
            raise DataError(
                f"It has {most} objects, past the {self.count or MOST_PLANES} planes of '{self.output}'. "
                "Raise 'count', or add a 'filter_objects' step."
            )
        ids = np.full((len(objects.is_null), self.count or max(most, 1)), _NO_ID)
        ids[objects.places] = objects.ids
        return ids


def _members(ids: Array | None, relatives: Relatives) -> tuple[tuple[Array, Array], Array | None]:
    """The keys of the planes' objects and descendants with a number each, and (N, planes, numbers) of 0 and 1."""
    if ids is None:
        return (np.empty(0, np.int64), np.empty(0, np.int64)), None
    rows, planes = np.nonzero(ids != _NO_ID)
    own, (parents, children) = object_keys(rows, ids[rows, planes]), relatives
    at = first_places(own, parents)
    places = np.concatenate([np.arange(len(own)), at[at >= 0]])
    keys, members = np.unique(np.concatenate([own, children[at >= 0]]), return_inverse=True)
    numbers = Objects.of_keys(keys, len(ids)).places[1] + 1
    tables = np.zeros((*ids.shape, 1 << int(numbers.max(initial=0)).bit_length()), np.int32)
    tables[rows[places], planes[places], numbers[members]] = 1
    return (keys, numbers), tables


class BoxesFromMask(BuiltInStep, name="boxes_from_mask"):
    """Make the 2D boxes tight on the instance mask, and drop those of objects that have no pixel left.

    Use it after `resize`, or to get boxes from a run that has no box labeler. A parent is measured with its children. A
    box stays as it is where the capture has no mask, or where it was larger than its object's pixels in the source:
    `drop` the boxes first to make them all anew.
    """

    input: str | None = setting(_MASK_HELP, default=None)
    output: str | None = setting("The boxes. By default, the mask's, or a new 'boxes2d'.", default=None)

    def apply(self, flow: Flow) -> None:
        mask = flow.pick(self.input, kinds.INSTANCE)
        boxes = boxes_of(flow, mask, "output") if self.output is None else None
        name = flow.output_name(boxes.name if boxes else self.output, kinds.BOXES2D.name)
        old = flow.pick(name, kinds.BOXES2D, setting="output") if name in flow.entries else None
        if old and (old.mask not in (None, "", mask.name) or not share_a_camera(old, mask)):
            raise PipelineError(f"'{old.name}' does not go with the mask '{mask.name}'. Give 'output' another name.")
        traced = TracedMask(flow, mask)
        listed, objects = traced.listing(old), traced.listed(old)
        found, scale = traced.measure(old), flow.pixel_size(mask)
        if old:
            tight = Host(_tight_boxes, found, scale, *WarpChain.of(flow, name).lazily_moved())
            column, value = old, Host(_new_where_null, tight, objects, found, scale, column=old, listed=listed)
        else:
            column = _of_objects(flow, mask, listed, name, kinds.BOXES2D, tight=not traced.has_hierarchy)
            value = Host(_new_boxes, objects, found, scale)
        flow.put(
            Entry(column, ObjectLists(value), families=traced.families(old)), [name, mask.name] if old else [mask.name]
        )


def _of_objects(flow: Flow, mask: Column, listed: Column, name: str, kind: kinds.Kind, **fields: Any) -> Column:
    """Declare a column that is made from a mask and the classes of its objects."""
    link = mask.name if len(flow.of_kind(kinds.INSTANCE)) > 1 else None
    fields = {"labels": listed.labels, "label_table": listed.label_table, **fields}
    return Column.of_kind(name, kind, camera=mask.camera, mask=link, **fields)


def _in_frame(stats: Array, scale: Array) -> Array:
    return stats if scale[0] == scale[1] == 1 else stats * [1, *scale, *scale]


def _tight_boxes(found: MaskStatistics, scale: Array, boxes: Objects, moved: Any = None) -> Objects:
    """Tighten the boxes. If they have yet to follow a warp, `moved()` does that, for boxes that no mask measures."""
    stats = found.of(boxes)
    if moved and stats[:, 0].min(initial=0) < 0:
        boxes = moved()
    return tightened(boxes, _in_frame(stats, scale)).take(stats[:, 0] != 0)


def _new_boxes(listed: Objects, found: MaskStatistics, scale: Array) -> Objects:
    if found.padded is None:
        return Objects.of(pa.nulls(len(listed.is_null), kinds.BOXES2D.arrow_type))
    counts, *fields = _in_frame(found.of(listed), scale).T.astype(np.float64, order="C")
    return listed.as_kind(kinds.BOXES2D, *fields).take(counts > 0)


def _new_where_null(boxes: Objects, *measured: Any, column: Column, listed: Column) -> Objects:
    """Make boxes for the captures whose `column` is null, unless they show a class of `listed` that it lacks.

    `measured` are the arguments of `_new_boxes`.
    """
    if not boxes.is_null.any():
        return boxes
    new = _new_boxes(*measured)
    lists = new.to_arrow()
    if not listed.labels.items() <= column.labels.items():
        ids = mapped(new.names(listed), {name: number for number, name in column.labels.items()}, pa.int32())
        is_known = np.bincount(new.owners, np.asarray(ids.is_null()), len(lists)) == 0
        lists = pc.if_else(pa.array(is_known), new.with_fields(label_id=ids).to_arrow(), None)
    return Objects.of(pc.coalesce(boxes.to_arrow(), lists))
