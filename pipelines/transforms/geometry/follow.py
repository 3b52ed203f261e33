"""Applying one geometric step to all the columns. Each follows its camera's warp, stays, or becomes invalid."""

import dataclasses
from collections.abc import Collection, Sequence

from gtpipe.errors import PipelineError
from gtpipe.perception.model import kinds
from gtpipe.pipelines.trace.flow import Entry, Flow
from gtpipe.pipelines.transforms.families import pin_families
from gtpipe.pipelines.transforms.geometry.rules import RULES
from gtpipe.pipelines.transforms.geometry.visible_objects import measure_objects
from gtpipe.pipelines.transforms.geometry.warp import Warp
from gtpipe.pipelines.transforms.geometry.warp_chain import WarpChain
from gtpipe.pipelines.transforms.views import ObjectGroup, View, object_groups

_LABELS = *kinds.OBJECT_LISTS, *kinds.IDS, kinds.CAMERA, kinds.DEPTH, kinds.RANGE, kinds.NORMAL, kinds.POSITION
_IMAGES = kinds.RGB, kinds.IMAGE


def follow(
    flow: Flow, warps: Sequence[tuple[View, Warp]], framed: Collection[str], step: str, left: Collection[str]
) -> None:
    """Move the columns of these views. One that cannot follow is an error only if it is used later.

    `framed` are the columns of all views, moved or not, and `left` those that the user wants left as they are.
    """
    unframed = [name for name in flow.entries if name not in framed]
    with WarpChain.extending(flow, [view for view, _ in warps], left):
        groups = object_groups(flow)
        for group in groups:
            if group.mask:
                pin_families(flow, group.mask)
        for view, warp in warps:
            before, own_groups = dict(flow.entries), [group for group in groups if group.view == view]
            if warp.traits.crops and not warp.is_idle:
                _refuse_doubts(flow, own_groups, step, left)
            for name in (*view.names, *unframed):
                if name not in left and flow.is_usable(name):
                    _move(flow, WarpChain.of(flow, name), warp, step)
            for name in view.names:
                if name in left and not warp.is_idle:
                    _leave(flow, flow.entries[name], view, left, step)
            for group in own_groups:
                measure_objects(flow, group, warp, before)


def _refuse_doubts(flow: Flow, groups: Sequence[ObjectGroup], step: str, left: Collection[str]) -> None:
    for group in groups:
        for column in group.lists:
            if group.doubt and column.name not in left:
                flow.invalidate(
                    column.name, f"({step}) cannot tell which objects of '{column.name}' stay. {group.doubt}"
                )


def _move(flow: Flow, chain: WarpChain, warp: Warp, step: str) -> None:
    column = chain.column
    try:
        if column.kind not in RULES:
            raise PipelineError(
                f"A column of kind {column.kind} has no rule for that. Make it after this step"
                + ("," if column.kind in _LABELS else ", name it in this step's 'leave',")
                + " or leave it out with 'keep'."
            )
        flow.entries[column.name] = RULES[column.kind](flow, chain, warp)
    except PipelineError as error:
        if not warp.is_idle:
            flow.invalidate(column.name, f"({step}) cannot move '{column.name}'. {error}")


def _leave(flow: Flow, entry: Entry, view: View, left: Collection[str], step: str) -> None:
    """Handle a column in the step's `leave`: a label becomes invalid, and a spare image a plain tensor."""
    column = entry.column
    moved = [flow.entries[name].column for name in view.names if name not in left]
    if column.kind in _LABELS or (column.kind in _IMAGES and not any(each.kind in _IMAGES for each in moved)):
        flow.invalidate(
            column.name,
            f"({step}) leaves '{column.name}' as it is, so it no longer fits '{moved[0].name}'. "
            "Take it out of 'leave', or leave it out with 'keep'.",
        )
    elif entry.size:
        plain = dataclasses.replace(column, kind=kinds.TENSOR, dims=(), camera=None)
        flow.entries[column.name] = Entry(plain, entry.value, fault=entry.fault)
