"""One geometric step over all the columns: each follows its camera's warp, stays, or is left wrong."""

import dataclasses
from collections.abc import Collection, Sequence

from gtpipe.errors import PipelineError
from gtpipe.perception.model import kinds
from gtpipe.pipelines.trace.flow import Entry, Flow
from gtpipe.pipelines.transforms.geometry.rules import RULES
from gtpipe.pipelines.transforms.geometry.views import ObjectGroup, View, object_groups
from gtpipe.pipelines.transforms.geometry.visible_objects import measure_objects, note_witnesses, settle_objects
from gtpipe.pipelines.transforms.geometry.warp import Warp
from gtpipe.pipelines.transforms.outlines import remember

_LABELS = *kinds.OBJECT_LISTS, *kinds.IDS, kinds.CAMERA, kinds.DEPTH, kinds.RANGE, kinds.NORMAL, kinds.POSITION
_IMAGES = kinds.RGB, kinds.IMAGE


def follow(
    flow: Flow, warps: Sequence[tuple[View, Warp]], framed: Collection[str], step: str, left: Collection[str]
) -> None:
    """Move the columns of these views. One that cannot follow is an error only if it is used later.

    `framed` are the columns of all views, moved or not, and `left` those that the user wants left as they are.
    """
    settle_objects(flow, left)
    groups = object_groups(flow)
    for group in groups:
        if group.mask:
            remember(flow, group.mask)
    unframed = [name for name in flow.entries if name not in framed]
    for view, warp in warps:
        _start_level(flow, view)
        before, own_groups = dict(flow.entries), [group for group in groups if group.view == view]
        if warp.traits.crops and not warp.is_idle:
            _refuse_doubts(flow, own_groups, step, left)
        for name in (*view.names, *unframed):
            if name not in left and not flow.entries[name].fault:
                _move(flow, flow.entries[name], warp, step)
        for name in () if warp.is_idle else (name for name in view.names if name in left):
            _leave(flow, flow.entries[name], view, left, step)
        for group in own_groups:
            measure_objects(flow, group, warp, before)
    note_witnesses(flow)


def _start_level(flow: Flow, view: View) -> None:
    """Masks and depth must come from the same pixels. Once a step has rewritten one, all go on from its grid."""
    entries = {name: flow.entries[name] for name in view.names}
    picked = {name: each for name, each in entries.items() if each.size and each.column.kind not in kinds.IMAGES}
    if len({entry.warps for entry in picked.values() if not entry.fault}) > 1:
        flow.entries |= {name: dataclasses.replace(each, warps=(), unwarped=None) for name, each in picked.items()}


def _refuse_doubts(flow: Flow, groups: Sequence[ObjectGroup], step: str, left: Collection[str]) -> None:
    for group in groups:
        for column in group.lists if group.doubt else ():
            if column.name not in left:
                flow.spoil(column.name, f"({step}) cannot tell which objects of '{column.name}' stay. {group.doubt}")


def _move(flow: Flow, entry: Entry, warp: Warp, step: str) -> None:
    column = entry.column
    try:
        if column.kind not in RULES:
            raise PipelineError(
                f"A column of kind {column.kind} has no rule for that. Make it after this step"
                + ("," if column.kind in _LABELS else ", name it in this step's 'leave',")
                + " or leave it out with 'keep'."
            )
        flow.entries[column.name] = RULES[column.kind](flow, entry, warp)
    except PipelineError as error:
        if not warp.is_idle:
            flow.spoil(column.name, f"({step}) cannot move '{column.name}'. {error}")


def _leave(flow: Flow, entry: Entry, view: View, left: Collection[str], step: str) -> None:
    """What stays behind no longer lies over the frame. A label is then wrong, and a spare image a plain tensor."""
    column = entry.column
    moved = [flow.entries[name].column for name in view.names if name not in left]
    if column.kind in _LABELS or (column.kind in _IMAGES and not any(each.kind in _IMAGES for each in moved)):
        flow.spoil(
            column.name,
            f"({step}) leaves '{column.name}' as it is, so it no longer fits '{moved[0].name}'. "
            "Take it out of 'leave', or leave it out with 'keep'.",
        )
    elif entry.size:
        plain = dataclasses.replace(column, kind=kinds.TENSOR, dims=(), camera=None)
        flow.entries[column.name] = Entry(plain, entry.value, fault=entry.fault)
