"""Keeping views in order. In a mirror, the left camera of a pair is the right one.

The order is found from the draws alone, before any pixel is read, so a swap costs no copy.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from gtpipe.errors import DataError
from gtpipe.perception.labels.axes import Axes
from gtpipe.perception.labels.camera import Camera
from gtpipe.perception.labels.rigs import mirrored_order, offsets_between, sides_of
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Source
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.perception.views.subset import Subset
from gtpipe.pipelines.backends.cpu import serial_runner
from gtpipe.pipelines.loader.earlier_steps import may_be_reversed
from gtpipe.pipelines.loader.loading import Loading
from gtpipe.pipelines.plan.plan import Plan
from gtpipe.pipelines.steps.declaration import Step
from gtpipe.pipelines.steps.geometric import Geometric
from gtpipe.pipelines.trace import GROUP, Entry, Flow, Group, Host
from gtpipe.pipelines.transforms.geometry.warp import product

_REVERSED = "\0reverses x", "\0reverses y"
_ROUNDING = 1e-9


class ReversedAxes(Step):
    """A last step, which tells whether those before it have reversed x and y. It leaves them nothing else to do."""

    name = "views"

    def apply(self, flow: Flow) -> None:
        state = flow.state
        for pending in (state.selections, state.counts, state.marks, state.default_images):
            pending.clear()
        for axis, name in enumerate(_REVERSED):
            flow.put(Entry(Column(name, kinds.FLAG), Host(_is_reversed, GROUP, *state.reorientations, axis=axis)))

    def settings(self) -> dict[str, Any]:
        return {}


def _is_reversed(group: Group, *mappings: Array, axis: int) -> pa.Array:
    unmoved = np.broadcast_to(np.eye(3), (len(group.captures), 3, 3))
    return pa.array(product(unmoved, *mappings)[:, axis, axis] < -_ROUNDING)


@dataclass(frozen=True)
class ViewOrder:
    """Says which camera stands in the place of each view after the steps."""

    chosen: Subset
    """The loader's rows."""
    samples: Source
    plan: Plan | None
    """Gives the flags of `ReversedAxes`. None if no step mirrors or rotates."""
    may_be_reversed: bool
    """Whether the source was flipped when it was written, which left the sensors their names."""

    @classmethod
    def of(cls, loading: Loading, samples: Source) -> Self | None:
        """None if the views are always in the order in which they were named."""
        steps = loading.pipeline.all_steps
        can_reverse = any(isinstance(step, Geometric) and step.traits().moves_3d for step in steps)
        plan = loading.plan_with(ReversedAxes(), _REVERSED) if can_reverse else None
        was_flipped = may_be_reversed(loading.source.provenance)
        return cls(loading.pool, samples, plan, was_flipped) if can_reverse or was_flipped else None

    def of_samples(self, numbers: Array, rows: Array, seed: int, epoch: int) -> Array:
        """The order of the views, from the numbers and the rows of each sample's first frame. All are (N, views)."""
        count, views = rows.shape
        order, reverses = np.tile(np.arange(views), (count, 1)), np.zeros((2, count), bool)
        if self.plan:
            runner = serial_runner(self.samples, self.plan, seed, epoch, whole=self.chosen.whole, pool=self.chosen)
            flags = runner.run(numbers[:, 0].tolist())
            assert flags
            reverses = np.array([flags.records[name] for name in _REVERSED])
        if not len(places := np.flatnonzero(reverses.any(axis=0) | self.may_be_reversed)):
            return order
        for sides, is_reversed in zip(self._sides(rows[places]), reverses[:, places], strict=True):
            if self.may_be_reversed:  # views are named from left to right, and from top to bottom
                is_reversed = is_reversed ^ (np.triu(sides).sum(axis=(1, 2)) < 0)
            chosen = places[is_reversed]
            order[chosen] = np.take_along_axis(mirrored_order(sides[is_reversed]), order[chosen], axis=1)
        return order

    def _sides(self, rows: Array) -> tuple[Array, Array]:
        """`sides_of` the cameras in x and in y. Those without poses are taken to stand in a row, as they were named."""
        whole, (count, views) = self.chosen.whole, rows.shape
        offsets = np.full((count, views, views, 3), np.nan)
        for column in whole.schema.of_kind(kinds.CAMERA)[:1]:
            records = whole.read(rows.ravel().tolist(), [column.name]).records[column.name].combine_chunks()
            offsets = offsets_between(Camera.of_batch(records, Axes.of(column)), views)
        is_unknown = np.isnan(offsets).any(axis=(1, 2, 3))
        if self.may_be_reversed and is_unknown.any():
            key = whole.read([int(rows[is_unknown][0, 0])], []).key(0)
            raise DataError(
                f"{key}: it was processed with a flip or a rotation, and without the cameras' poses nothing tells "
                "which view is now on the left. Move that step to the loader, or process again and keep the camera."
            )
        offsets[is_unknown] = (np.arange(views) - np.arange(views)[:, None])[..., None] * [1, 0, 0]
        return sides_of(offsets, 0), sides_of(offsets, 1)
