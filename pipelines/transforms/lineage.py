"""Recording which column a step made from which, and which columns a change has put out of date."""

import dataclasses
from collections.abc import Collection

from gtpipe.perception.model import kinds
from gtpipe.perception.model.links import show_one_surface
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.trace import Flow
from gtpipe.pipelines.transforms.views import painted_by


def derived(column: Column, source: Column) -> Column:
    """Declare `column` as made from `source`: it has the same camera, and is no more up to date."""
    return dataclasses.replace(
        column,
        camera=source.camera,
        derived_from=source.derived_from if column.name == source.name else source.name,
        superseded_by=None if source.superseded_by == column.name else source.superseded_by,
    )


def outdate(flow: Flow, changed: Collection[Column]) -> None:
    """Mark all that still shows the old content of these columns, which are given as they were before the step."""
    names = {column.name for column in changed}
    for column in changed:
        flow.redeclare(column.name, superseded_by=None)
    for column in changed:
        stale = {other.name for other in flow if show_one_surface(column, other)} - names
        while made := {other.name for other in flow if _follows(other, {column.name, *stale})} - stale - names:
            stale |= made
        for name in stale:
            flow.redeclare(name, superseded_by=column.name)
        # Nothing is known of how boxes fit a rewritten mask.
        for boxes in painted_by(flow, column, kinds.BOXES2D) if column.kind == kinds.INSTANCE else ():
            flow.redeclare(boxes.name, tight=False)
            flow.amend(boxes.name, families=None)


def _follows(column: Column, sources: Collection[str]) -> bool:
    return column.derived_from in sources and column.is_tensor and column.kind != kinds.NORMAL
