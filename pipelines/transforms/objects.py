"""Finding objects by their labels, and taking them out of a capture."""

import functools
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.errors import ArgumentError
from gtpipe.perception.labels.objects import Objects
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column, only
from gtpipe.pipelines.trace import Expression, Flow, Host, look_up
from gtpipe.pipelines.transforms.geometry.warp_chain import WarpChain, without
from gtpipe.pipelines.transforms.mask_statistics import pin_families, to_frame
from gtpipe.pipelines.transforms.views import ObjectGroup, View
from gtpipe.sentis.enums import DataType


def labelled_lists(flow: Flow) -> list[Column]:
    """The usable columns that list objects with their classes."""
    return [column for column in flow.usable(flow.of_kind(*kinds.OBJECT_LISTS)) if column.kind != kinds.OCCLUSION]


def union(*keys: Array) -> Array:
    """Any number of arrays of object keys as one. Repeats stay."""
    return np.concatenate([np.empty(0, np.int64), *keys])


def with_labels(flow: Flow, columns: Sequence[Column], names: Iterable[str]) -> Host:
    """The `Objects.keys` of the objects that have one of these labels in any of the columns."""
    wanted = pa.array(list(names), pa.string())

    def keys(*lists: pa.ListArray) -> Array:
        pairs = zip(map(Objects.of, lists), columns, strict=True)
        return union(*(objects.keys[np.asarray(pc.is_in(objects.names(column), wanted))] for objects, column in pairs))

    return Host(keys, *(WarpChain.of(flow, column.name).objects for column in columns))


def listed_in(flow: Flow, columns: Sequence[Column]) -> Host:
    """The `Objects.keys` of all the objects in the columns."""
    lists = (WarpChain.of(flow, column.name).remaining_objects for column in columns)
    return Host(lambda *lists: np.unique(union(*(Objects.of(each).keys for each in lists))), *lists)


def boxes_of(flow: Flow, mask: Column, setting: str) -> Column | None:
    """The 2D boxes of a mask's objects, if it has any. Where it has several, the `setting` must choose."""
    own = flow.preferred(column for column in flow.of_kind(kinds.BOXES2D) if _is_of_mask(flow, column, mask))
    boxes = only(own, f"Set '{setting}' to one of them.")
    return boxes and flow.column(boxes.name)


def _is_of_mask(flow: Flow, column: Column, mask: Column) -> bool:
    """Whether the mask paints the column's objects. Raises if that is unknown."""
    own = flow.mask_of(column)
    return own is not None and own.name == mask.name


def remove_objects(flow: Flow, gone: Host, fill: int | None, step: str, group: ObjectGroup) -> None:
    """Take the objects with these keys out of a group's lists. A `fill` replaces their pixels in the masks."""
    masks = flow.usable([group.mask] if group.mask and fill is not None else [])
    for mask in masks:
        pin_families(flow, mask, erased=gone)
    lists = [column.name for column in flow.usable(group.lists)]
    for name in lists:
        flow.change_records(name, without, gone)
    stale = [column for column in flow.of_kind(kinds.TENSOR) if column.objects in lists]
    if fill is not None:
        stale += [column for column in flow.of_kind(kinds.MAP) if column.labels and column.name in group.view.names]
        for mask in masks:
            _erase(flow, mask, gone, fill, step)
    for column in stale:
        flow.invalidate(column.name, f"({step}) removes objects that '{column.name}' shows. Make it after this step.")


def _erase(flow: Flow, mask: Column, gone: Host, fill: int, step: str) -> None:
    """Fill the objects' pixels in an instance mask, and in the semantic masks that lie over it."""
    ids = Expression.of(flow, mask, DataType.INT)
    is_gone = look_up(ids, Host(lambda keys: (keys, np.ones(len(keys))), gone), ids.like(0))
    semantics = _semantic_masks(flow, mask, step)
    for column in [mask, *semantics] if semantics and not flow.lacks(mask.name) else [mask]:
        cleared = ids.like(fill).where(is_gone, Expression.of(flow, column, DataType.INT))
        put_ids(cleared, flow.column(column.name), fill, fill)


def _semantic_masks(flow: Flow, mask: Column, step: str) -> list[Column]:
    """The semantic masks that lie over an instance mask."""
    found = []
    for column in flow.usable(flow.of_kind(kinds.SEMANTIC)):
        try:
            if _is_of_mask(flow, column, mask):
                found.append(column)
        except ArgumentError as error:
            if len(flow.of_kind(kinds.CAMERA)) == 1 and not column.camera:
                found.append(column)
            else:
                flow.invalidate(column.name, f"({step}) cannot find objects in '{column.name}'. {error}")
    return found


def require_instances(flow: Flow, group: ObjectGroup, step: str, remedy: str) -> None:
    """Invalidate the semantic masks that have no instance mask beside them to tell whose their pixels are."""
    for column in _semantic_masks_alone(flow, group.view):
        flow.invalidate(
            column.name, f"({step}) cannot find objects in '{column.name}' without an instance mask. {remedy}"
        )


def clear_inside_boxes(flow: Flow, group: ObjectGroup, gone: Host, fill: int) -> None:
    """Without an instance mask, clear the pixels of an object's class in its box, unless a box that stays has them."""
    boxes = [column for column in flow.usable(group.lists) if column.kind == kinds.BOXES2D]
    for mask in _semantic_masks_alone(flow, group.view) if boxes else ():
        classes = Expression.of(flow, mask, DataType.INT)
        find = functools.partial(_inside_boxes, mask, boxes)
        found = Host(find, classes.symbol, to_frame(flow, mask), gone, *(flow.records(each.name) for each in boxes))
        is_gone = Expression.fed(flow, found, classes.symbol.shape, DataType.INT)
        put_ids(classes.like(fill).where(is_gone, classes), mask, fill, fill)


def _inside_boxes(
    mask: Column, columns: Sequence[Column], classes: Array, scale: Array, gone: Array, *lists: pa.ListArray
) -> Array:
    """Flag the pixels of `classes`, (N, H, W), that only the boxes of objects in `gone` account for."""
    class_ids = {name: number for number, name in mask.labels.items()}
    windows: list[tuple[bool, int, str, Array]] = []
    for column, boxes in zip(columns, map(Objects.of, lists), strict=True):
        is_gone = np.isin(boxes.keys, gone)
        is_wanted = np.isin(boxes.owners, boxes.owners[is_gone])
        boxes, is_gone = boxes.take(is_wanted), is_gone[is_wanted]
        corner, size = np.hsplit(np.nan_to_num(boxes.boxes), 2)
        edges = np.hstack([np.floor(corner / scale), np.ceil((corner + size) / scale)])
        windows += zip(is_gone, boxes.owners, boxes.names(column).to_pylist(), edges.clip(0).astype(int), strict=True)
    flags = np.zeros(classes.shape, np.int32)
    # The boxes that stay come last, and take the flags back.
    for goes, row, name, (left, top, right, bottom) in sorted(windows, key=lambda each: not each[0]):
        window = np.s_[row, top:bottom, left:right]
        flags[window][classes[window] == class_ids.get(name)] = goes
    return flags


def _semantic_masks_alone(flow: Flow, view: View) -> list[Column]:
    """The semantic masks of a view that has no instance mask."""
    masks = [column for column in flow.usable(flow.of_kind(kinds.SEMANTIC)) if column.name in view.names]
    return [column for column in masks if not (_has_instance_labeler(flow, view) or flow.lacks(column.name))]


def _has_instance_labeler(flow: Flow, view: View) -> bool:
    """Whether the view has an instance mask, or lists the objects of one whose file is missing."""
    masks = flow.usable(column for column in flow.of_kind(kinds.INSTANCE) if column.name in view.names)
    lists = [column for column in flow.of_kind(kinds.INSTANCES) if column.name in (mask.objects for mask in masks)]
    return not all(flow.lacks(column.name) for column in (*masks, *lists))


def put_ids(ids: Expression, column: Column, lowest: int, highest: int) -> None:
    """Replace a mask by one that may hold new ids between those bounds."""
    assert column.element_type
    dtype = column.element_type.dtype
    fits = dtype.kind in "iu" and np.iinfo(dtype).min <= lowest and highest <= np.iinfo(dtype).max
    ids.put(column, ids.flow.size_of(column), column.element_type if fits else None)
