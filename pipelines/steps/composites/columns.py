"""Joining the columns of a capture and of its partners, and refusing those that a composite makes untrue."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pyarrow as pa

from gtpipe.errors import DataError, PipelineError
from gtpipe.perception.labels.objects import Objects
from gtpipe.perception.labels.records import field_of
from gtpipe.perception.labels.tracks import FIRST_MADE_UP_ID
from gtpipe.perception.model import kinds, links
from gtpipe.perception.model.element_type import Array, ElementType
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.trace import Entry, Flow, Host, Symbol, fed, read_pixels, write_pixels
from gtpipe.pipelines.trace.host import ObjectLists
from gtpipe.pipelines.transforms.views import views
from gtpipe.sentis.enums import DataType

JOINED_LISTS = (
    *(kinds.BOXES2D, kinds.CROWDS, kinds.ATTRIBUTES, kinds.KEYPOINTS),
    *(kinds.INSTANCES, kinds.OCCLUSION, kinds.HIERARCHY),
)
"""The lists of objects that are still true beside those of another capture."""
JOINED_PIXELS = *kinds.IMAGES, *kinds.IDS, kinds.DEPTH, kinds.RANGE
"""Likewise, the columns over the frame."""
_NO_ROOM = "leaves no room for those of other captures. Number the objects from 1."


def refuse(flow: Flow, column: Column, why: str) -> None:
    """Mark a column as wrong, which is an error only if it is used or kept."""
    made_later = " Make it after this step, or leave" if column.derived_from else " Leave"
    flow.invalidate(column.name, f"makes '{column.name}' untrue. {why}{made_later} it out with 'keep'.")


def note_composite(flow: Flow) -> None:
    """Let later steps know that the frame no longer shows just what the source's row does."""
    flow.state.composited = f"step {flow.step_number} ({flow.step_name})"


def joinable(flow: Flow, wanted: Collection[kinds.Kind], why_not: str) -> Iterator[Column]:
    """The usable columns of these kinds. All others that describe the frame are refused."""
    for column in flow.usable(flow):
        if column.kind in wanted:
            yield column
        elif column.kind == kinds.FILES and column.details.get(kinds.FRAME_IMAGES):
            refuse(flow, column, "It holds images of the frame, which are files.")
        elif column.kind != kinds.CAMERA and (column.kind.is_label or links.can_have_camera(column) or column.objects):
            refuse(flow, column, why_not)


def replace_pixels(flow: Flow, column: Column, values: Symbol, element_type: ElementType | None = None) -> None:
    """Write new values, (H, W) or (C, H, W), in a column's place. A provisional alpha stays provisional."""
    provisional = flow.state.provisional
    write_pixels(flow, values, column, flow.size_of(column), element_type or column.element_type)
    flow.state.provisional = provisional


def stored_pixels(flow: Flow, column: Column) -> Symbol:
    """A column as (H, W) or (C, H, W), in the type that holds its values."""
    return read_pixels(flow, column, flow.tensor(column.name).data_type)


def type_for_new_ids(mask: Column) -> ElementType:
    return ElementType.LONG if mask.element_type is ElementType.LONG else ElementType.INT


def require_one_view(flow: Flow) -> None:
    if len(views(flow)) > 1:
        raise PipelineError("It takes rows that have one camera. Use 'drop' first for the other cameras' columns.")


def have_one_size(flow: Flow, one: Column, other: Column) -> bool:
    """False if two columns are known to differ in size."""
    first, second = ((size.width, size.height) if (size := flow.size_of(each)) else () for each in (one, other))
    return first == second or None in (*first, *second)


def require_one_size(flow: Flow, one: Column, other: Column) -> None:
    if not have_one_size(flow, one, other):
        raise PipelineError(f"'{one.name}' and '{other.name}' differ in size. Put a 'resize' step before this one.")


def refuse_size(flow: Flow, column: Column, other: Column) -> None:
    refuse(flow, column, f"It has another size than '{other.name}'. Put a 'resize' step first.")


def needed_of_partners(flow: Flow, *more: kinds.Kind) -> list[str]:
    """The source's columns that a partner must have if the capture has them, whichever columns are asked for."""
    wanted = kinds.RGB, kinds.IMAGE, *kinds.IDS, kinds.BOXES2D, kinds.KEYPOINTS, *more
    return [column.name for column in flow.source.of_kind(*wanted)]


def without_positions(objects: Objects) -> Objects:
    """Keypoints whose 3D positions are unknown, since those are in the frame of another camera."""
    return objects.with_fields(points=objects.inner("points").with_fields(position=None).to_arrow())


def new_ids(ids: Array, parts: Array, number: int) -> Array:
    """The ids of one of the `parts` captures that a composite is made of: parts * id + number.

    An object's new id depends on no other object, so it is the same in all frames of a clip.
    """
    first = ids & FIRST_MADE_UP_ID
    counted = (ids.astype(np.int64) - first) * parts + number
    if counted.max(initial=0, where=ids > 0) >= FIRST_MADE_UP_ID:
        largest = ids[counted >= FIRST_MADE_UP_ID][0]
        raise DataError(f"The instance id {largest} {_NO_ROOM}")
    return np.where(ids < 0, ids, first + counted)


def with_new_ids(flow: Flow, mask: Column, masks: Sequence[Symbol], parts: Host) -> list[Symbol]:
    """As `new_ids`, for the instance masks of a composite's captures."""
    factor = fed(parts, (), DataType.INT)
    if not mask.objects:  # a list of its objects shows such ids without a pass over the pixels
        message = f"An id in '{mask.name}' {_NO_ROOM}"
        masks = [flow.refuse(ids, ids >= FIRST_MADE_UP_ID // factor, message) for ids in masks]
    return [(ids * factor + number).where(ids > 0, ids) for number, ids in enumerate(masks)]


def renumbered(objects: Objects, parts: Array, number: int, kind: kinds.Kind) -> Objects:
    """The objects under their `new_ids`. A partner's colours, which may be the capture's too, become unknown."""

    def renumber(rows: Array, ids: Array) -> Array:
        return new_ids(ids, parts[rows], number).astype(np.int32)

    objects = objects.identified()
    fields: dict[str, Array | pa.Array | None] = {"instance_id": renumber(objects.owners, objects.ids)}
    if kind == kinds.INSTANCES and number:
        fields["color"] = None
    if kind == kinds.HIERARCHY:
        lists = field_of(objects.items, "children").fill_null(pa.scalar([], pa.list_(pa.int32())))
        children, owners = np.asarray(lists.flatten().fill_null(0)), objects.owners.repeat(lists.value_lengths())
        offsets = np.cumsum([0, *lists.value_lengths().to_pylist()], dtype=np.int32)
        fields["children"] = pa.ListArray.from_arrays(offsets, renumber(owners, children))
    return objects.with_fields(**fields)


def concatenated(*parts: Objects) -> Objects:
    """Each capture's objects of all the parts. A list that is unknown in any part is unknown."""
    is_null = np.any([part.is_null for part in parts], axis=0)
    owners = np.concatenate([part.owners for part in parts])
    order = np.argsort(owners, kind="stable")
    order = order[~is_null[owners[order]]] if is_null.any() else order
    items = pa.concat_arrays([part.items for part in parts]).take(pa.array(order))
    return Objects(items, np.searchsorted(owners[order], np.arange(len(is_null) + 1)), is_null)


def put_lists(flow: Flow, name: str, parts: Sequence[Host], others: Sequence[Flow]) -> None:
    """Replace a column by the `Objects` of several captures."""
    is_tight = all(each.entries[name].column.tight for each in (flow, *others))
    column = dataclasses.replace(flow.entries[name].column, tight=is_tight)
    flow.put(Entry(column, ObjectLists(Host(concatenated, *parts))))


def is_usable_in_all(flow: Flow, name: str, others: Sequence[Flow]) -> bool:
    """Whether no step has left a column wrong. If one has for a partner, it is wrong for the capture too."""
    if fault := next((each.entries[name].fault for each in (flow, *others) if each.entries[name].fault), None):
        flow.amend(name, fault=fault)
    return not fault
