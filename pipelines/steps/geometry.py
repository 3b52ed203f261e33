"""Steps that move the frame. Each decides a size and a mapping; `pipelines.geometry` moves the columns."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from gtpipe.errors import DataError, PipelineError
from gtpipe.perception import kinds
from gtpipe.perception.element_type import Array
from gtpipe.pipelines.flow import Flow, Size
from gtpipe.pipelines.geometry.rules import follow
from gtpipe.pipelines.geometry.warp import Traits, Warp, aligned_turns, camera_turns, scalings
from gtpipe.pipelines.host import Host
from gtpipe.pipelines.steps.declaration import MAX_SIDE, BuiltInStep, setting, side


class Geometric(BuiltInStep):
    """A step that maps pixel coordinates. Sizes are arrays of (width, height), a row for each capture."""

    leave: Sequence[str] = setting("Columns to leave as they are.", default=())
    draw_count: ClassVar[int] = 0

    @abstractmethod
    def traits(self) -> Traits: ...

    def size(self, old: Array) -> Array:
        """The new sizes. The plan asks too, with NaN for a length that it does not know."""
        return old

    @abstractmethod
    def mapping(self, old: Array, new: Array, draws: Array) -> Array:
        """(N, 3, 3), from old coordinates to new. Raises DataError if a frame does not suit the step."""

    def padding(self) -> tuple[float, ...]:
        return (0.0,)

    def apply(self, flow: Flow) -> None:
        old, traits = flow.frame_size(), self.traits()
        known = np.array([[old.width, old.height]], float)
        try:
            planned = self._checked_size(known)
            if not np.isnan(known).any():
                self.mapping(known, planned, np.full((1, self.draw_count), 0.5))
        except DataError as error:
            raise PipelineError(str(error)) from None
        width, height = (None if np.isnan(length) else int(length) for length in planned[0])
        new = Size(width, height, Host(self._checked_size, old.values))
        draws = flow.draws(self.draw_count) if self.draw_count else Host(lambda: None)
        mappings = Host(
            lambda old, new, draws: np.broadcast_to(self.mapping(old, new, draws), (len(old), 3, 3)),
            *(old.values, new.values, draws),
        )
        cameras = [column.name for column in flow.of_kind(kinds.CAMERA) if not flow.entries[column.name].fault]
        if traits.is_aligned:
            turns = Host(aligned_turns, mappings)
        elif cameras and not traits.shears:
            turns = Host(camera_turns, mappings, new.values, flow.records(cameras[0]))
        else:
            turns = Host(lambda mappings: np.full((len(mappings), 2, 2), np.nan), mappings)
        follow(flow, Warp(old, new, mappings, turns, traits, self.padding()), self.name, self.leave)

    def _checked_size(self, old: Array | None) -> Array:
        if old is None:
            raise DataError("It has neither an image nor a camera, so the size of its frame is unknown.")
        new = np.broadcast_to(self.size(old), old.shape).astype(float)
        if (new > MAX_SIDE).any():
            raise DataError(f"The new frame would have a side of {np.nanmax(new):,.0f}, and the limit is {MAX_SIDE:,}.")
        return new


def rounded(sizes: Array) -> Array:
    """To whole pixels, and at least one."""
    whole: Array = np.maximum(np.floor(sizes + 0.5), 1)
    return whole


class Resize(Geometric, name="resize"):
    """Scale the frame and every label with it.

    Give `width` and `height`, or one of them, `scale` or `longest_side` to keep the proportions. Colour is
    blended; ids, depth and vectors take the nearest pixel. Boxes are scaled, not measured again: add
    `boxes_from_mask` for that.
    """

    width: int | None = side("The new width.", default=None)
    height: int | None = side("The new height.", default=None)
    scale: float | None = setting("A factor for both sides.", default=None, least=1e-6, most=MAX_SIDE)
    longest_side: int | None = side("The new length of the longer side.", default=None)
    antialias: bool = setting("Average colour over all the pixels that shrink into one.", default=False)

    def __post_init__(self) -> None:
        if sum(way is not None for way in (self.width or self.height, self.scale, self.longest_side)) != 1:
            raise PipelineError("Give 'width' and 'height' (or one of them), or 'scale', or 'longest_side'.")

    def traits(self) -> Traits:
        return Traits(antialias=self.antialias)

    def size(self, old: Array) -> Array:
        if self.width and self.height:
            return np.array([self.width, self.height])
        if self.width:
            return rounded(np.where([True, False], self.width, old * self.width / old[:, :1]))
        if self.height:
            return rounded(np.where([False, True], self.height, old * self.height / old[:, 1:]))
        return rounded(old * (self.scale or (self.longest_side or 0) / old.max(axis=1, keepdims=True)))

    def mapping(self, old: Array, new: Array, draws: Array) -> Array:
        return scalings(new / old)
