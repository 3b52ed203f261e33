"""Finding objects by their labels, and taking them out of a capture."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from gtpipe.errors import ArgumentError
from gtpipe.perception.labels.classes import LabelValues
from gtpipe.perception.labels.keys import difference, distinct, is_among, object_keys, union
from gtpipe.perception.labels.objects import Objects
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column, only
from gtpipe.pipelines.trace import (
    GROUP,
    Flow,
    Group,
    Host,
    Symbol,
    fed,
    read_pixels,
    write_pixels,
)
from gtpipe.pipelines.trace.expressions import is_listed, look_up
from gtpipe.pipelines.transforms.geometry.warp_chain import WarpChain, Without
from gtpipe.pipelines.transforms.mask_statistics import Relatives, TracedMask, relatives_of
from gtpipe.pipelines.transforms.views import ObjectGroup
from gtpipe.sentis.enums import DataType


def with_labels(flow: Flow, columns: Sequence[Column], names: Iterable[str]) -> Host:
    """The `Objects.keys` of the objects that have one of these labels in any of the columns."""
    wanted = dict.fromkeys(names, 1)
    tables = [LabelValues(column, wanted, 0, 0) for column in columns]

    def keys(*lists: Objects) -> Array:
        return union(*(each.keys.compress(table.of(each) > 0) for each, table in zip(lists, tables, strict=True)))

    return Host(keys, *(WarpChain.of(flow, column.name).objects for column in columns))


def listed_in(flow: Flow, columns: Sequence[Column]) -> Host:
    """The `Objects.keys` of all the objects in the columns."""
    lists = (WarpChain.of(flow, column.name).remaining_objects for column in columns)
    return Host(lambda *lists: distinct(union(*(each.keys for each in lists))), *lists)


def boxes_of(flow: Flow, mask: Column, setting: str) -> Column | None:
    """The 2D boxes of a mask's objects, if it has any. Where it has several, the `setting` must choose."""
    own = flow.preferred(column for column in flow.of_kind(kinds.BOXES2D) if _is_of_mask(flow, column, mask))
    boxes = only(own, f"Set '{setting}' to one of them.")
    return boxes and flow.column(boxes.name)


def _is_of_mask(flow: Flow, column: Column, mask: Column) -> bool:
    """Whether the mask paints the column's objects. Raises if that is unknown."""
    own = flow.mask_of(column)
    return own is not None and own.name == mask.name


def remove_objects(flow: Flow, group: ObjectGroup, gone: Host, fill: int | None) -> None:
    """Take the objects with these keys out of a group's lists. A `fill` replaces their pixels in the masks."""
    lists = [column.name for column in flow.usable(group.lists)]
    stale = [column for column in flow.of_kind(kinds.TENSOR) if column.objects in lists]
    if fill is not None:
        stale += [column for column in flow.of_kind(kinds.MAP) if column.labels and column.name in group.view.names]
        if group.mask and flow.is_usable(group.mask.name):
            _erase(flow, group.mask, _with_shared_pixels(flow, group, gone), fill)
    for name in lists:
        flow.amend(name, value=Without(flow.records(name), gone))
    for column in stale:
        flow.invalidate(column.name, f"removes objects that '{column.name}' shows. Make it after this step.")


def _with_shared_pixels(flow: Flow, group: ObjectGroup, gone: Host) -> Host:
    """Add to these keys the ids of the pixels that several objects shared, where none of those objects stays."""

    def widened(gone: Array, listed: Array, relatives: Relatives) -> Array:
        parents, children = relatives
        shared, counts = np.unique(children, return_counts=True)
        needed = children[is_among(parents, difference(listed, gone))]
        return union(gone, difference(shared[counts > 1], listed, needed))

    if not (group.mask and TracedMask(flow, group.mask).has_hierarchy):
        return gone
    return Host(widened, gone, listed_in(flow, flow.usable(group.lists)), relatives_of(flow, group.mask))


def _erase(flow: Flow, mask: Column, gone: Host, fill: int) -> None:
    """Fill the objects' pixels in an instance mask, and in the semantic masks that lie over it."""
    TracedMask(flow, mask).pin_families(erased=gone)
    ids = read_pixels(flow, mask, DataType.INT)
    is_gone = is_listed(ids, gone)
    semantics = [column for column in flow.usable(flow.of_kind(kinds.SEMANTIC)) if _lies_over(flow, column, mask)]
    for column in [mask, *semantics] if semantics and not flow.lacks(mask.name) else [mask]:
        cleared = ids.like(fill).where(is_gone, read_pixels(flow, column, DataType.INT))
        put_ids(flow, cleared, flow.column(column.name), fill, fill)


def _lies_over(flow: Flow, semantic: Column, mask: Column) -> bool:
    """Whether a semantic mask shows the pixels of an instance mask. One that leaves a doubt becomes invalid."""
    try:
        return _is_of_mask(flow, semantic, mask)
    except ArgumentError as error:
        if len(flow.of_kind(kinds.CAMERA)) == 1 and not semantic.camera:
            return True
        flow.invalidate(semantic.name, f"cannot find objects in '{semantic.name}'. {error}")
        return False


def require_instances(flow: Flow, group: ObjectGroup, remedy: str) -> None:
    """Invalidate the semantic masks that have no instance mask beside them to tell whose their pixels are."""
    for column in semantic_masks_alone(flow, group):
        flow.invalidate(column.name, f"cannot find objects in '{column.name}' without an instance mask. {remedy}")


def clear_classes(flow: Flow, group: ObjectGroup, names: Collection[str], fill: int) -> None:
    """Without an instance mask, clear all pixels of these classes."""
    for mask in semantic_masks_alone(flow, group):
        replace_ids(flow, mask, {id_: fill for id_, name in mask.labels.items() if name in names})


def replace_ids(flow: Flow, mask: Column, moves: Mapping[int, int]) -> None:
    """Give these ids of a mask new values in every capture."""
    old_ids, new_ids = np.array(list(moves)), list(moves.values())

    def pairs(group: Group) -> tuple[Array, Array]:
        count = len(group.captures)
        return object_keys(np.arange(count)[:, None], old_ids).ravel(), np.tile(new_ids, count)

    if new_ids != old_ids.tolist():
        ids = read_pixels(flow, mask, DataType.INT)
        put_ids(flow, look_up(ids, Host(pairs, GROUP), ids), mask, min(new_ids), max(new_ids))


def clear_inside_boxes(flow: Flow, group: ObjectGroup, gone: Host, fill: int) -> None:
    """Without an instance mask, clear the pixels of an object's class in its box, unless a box that stays has them."""
    boxes = group.usable(flow, kinds.BOXES2D)
    for mask in semantic_masks_alone(flow, group) if boxes else ():
        classes, lists = read_pixels(flow, mask, DataType.INT), (flow.objects(each.name) for each in boxes)
        found = Host(_inside_boxes, classes, flow.pixel_size(mask), gone, *lists, mask=mask, columns=boxes)
        is_gone = fed(found, classes.shape, DataType.INT)
        put_ids(flow, classes.like(fill).where(is_gone, classes), mask, fill, fill)


def _inside_boxes(
    classes: Array, scale: Array, gone: Array, *lists: Objects, mask: Column, columns: Sequence[Column]
) -> Array:
    """Flag the pixels of `classes`, (N, H, W), that only the boxes of objects in `gone` account for."""
    class_ids = {name: number for number, name in mask.labels.items()}
    windows: list[tuple[bool, int, str, Array]] = []
    for column, boxes in zip(columns, lists, strict=True):
        is_gone = is_among(boxes.keys, gone)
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


def semantic_masks_alone(flow: Flow, group: ObjectGroup) -> list[Column]:
    """The semantic masks in a group's view, unless that has an instance mask, or the list of one that is missing."""
    own = [column for column in flow.usable(flow) if column.name in group.view.names]
    semantics, masks = ([each for each in own if each.kind == kind] for kind in (kinds.SEMANTIC, kinds.INSTANCE))
    lists = [column for column in flow.of_kind(kinds.INSTANCES) if column.name in (mask.objects for mask in masks)]
    if semantics and all(flow.lacks(column.name) for column in (*masks, *lists)):
        return [column for column in semantics if not flow.lacks(column.name)]
    return []


def put_ids(flow: Flow, ids: Symbol, column: Column, lowest: int, highest: int) -> None:
    """Replace a mask by one that may hold new ids between those bounds."""
    assert column.element_type
    dtype = column.element_type.dtype
    fits = dtype.kind in "iu" and np.iinfo(dtype).min <= lowest and highest <= np.iinfo(dtype).max
    write_pixels(flow, ids, column, flow.size_of(column), column.element_type if fits else None)
