"""Grouping a row's columns by their camera, and its lists of objects by the mask that paints them."""

from collections import defaultdict
from typing import NamedTuple

from gtpipe.errors import ArgumentError
from gtpipe.perception.model import kinds, links
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.trace import Flow

LABELLED = tuple(kind for kind in kinds.OBJECT_LISTS if kind != kinds.OCCLUSION)
"""The kinds that list objects with their classes."""


class View(NamedTuple):
    """Columns that show one frame."""

    names: list[str]
    camera: str | None
    """The camera's column, which the flow need not have."""
    doubt: str | None = None
    """Why it is unknown which camera they belong to."""


class ObjectGroup(NamedTuple):
    """Objects in which an instance id means one object, with the mask that paints them."""

    view: View
    lists: list[Column]
    mask: Column | None
    doubt: str | None = None
    """Why it is unknown which camera or mask they belong to."""

    def usable(self, flow: Flow, *wanted: kinds.Kind) -> list[Column]:
        """Its lists of these kinds that no step has left wrong."""
        return [column for column in flow.usable(self.lists) if column.kind in wanted]


def views(flow: Flow) -> list[View]:
    """Group the columns that lie in a frame by their camera. Without several cameras there is one view."""
    names: dict[str | None, list[str]] = defaultdict(list)
    doubts: dict[str, str] = {}
    for column in flow:
        if links.can_have_camera(column) or column.kind == kinds.CAMERA:
            try:
                camera = flow.camera_of(column)
            except ArgumentError as error:
                doubts[column.name] = str(error)
            else:
                names[camera.name if camera else column.camera or None].append(column.name)
    found = [View(own, camera) for camera, own in names.items()]
    return [*found, View(list(doubts), None, next(iter(doubts.values())))] if doubts else found


def object_groups(flow: Flow) -> list[ObjectGroup]:
    """Group the lists of objects by view and mask, those that a step has left wrong included."""
    groups: list[ObjectGroup] = []
    for view in views(flow):
        own: dict[tuple[str | None, str | None], ObjectGroup] = {}
        for column in flow.of_kind(*kinds.OBJECT_LISTS):
            if column.name in view.names:
                mask, doubt = _mask_or_doubt(flow, column)
                group = ObjectGroup(view, [], mask, doubt or view.doubt)
                own.setdefault((mask.name if mask else None, doubt), group).lists.append(column)
        groups += own.values()
    return groups


def painted_by(flow: Flow, mask: Column, kind: kinds.Kind) -> list[Column]:
    """The columns of a kind that are known to go with a mask."""
    masks = {column.name: _mask_or_doubt(flow, column)[0] for column in flow.of_kind(kind)}
    return [flow.entries[name].column for name, own in masks.items() if own and own.name == mask.name]


def _mask_or_doubt(flow: Flow, column: Column) -> tuple[Column | None, str | None]:
    try:
        return flow.mask_of(column), None
    except ArgumentError as error:
        return None, str(error)
