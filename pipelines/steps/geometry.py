"""Steps that move the frame. Each decides a size and a mapping; `pipelines.geometry` moves the columns."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np

from gtpipe.errors import DataError, PipelineError
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.steps.declaration import MAX_SIDE, BuiltInStep, setting, several, side
from gtpipe.pipelines.trace.flow import Flow, Size
from gtpipe.pipelines.trace.host import Host
from gtpipe.pipelines.transforms.geometry.follow import follow
from gtpipe.pipelines.transforms.geometry.views import View, frame_of, views
from gtpipe.pipelines.transforms.geometry.warp import (
    NO_PINHOLE,
    Traits,
    Warp,
    aligned_turns,
    camera_turns,
    matrices,
    moves,
    scalings,
)

ANTIALIAS_HELP = "Average colour over all the pixels that shrink into one."
_EXTREME_DRAWS = 0.0, np.nextafter(1.0, 0.0)
# A step that changes neither of these frames changes none.
_ODD_SIZES = np.array([[1.0, 1.0], [10007.0, 20011.0]])


class Geometric(BuiltInStep):
    """A step that maps pixel coordinates. Sizes are arrays of (width, height), a row for each capture."""

    leave: str | Sequence[str] = setting(
        "Columns to leave as they are: tensors, files, a second image, or all of a second camera's. "
        "A label that is left cannot be used or kept.",
        default=(),
    )
    draw_count: ClassVar[int] = 0

    @abstractmethod
    def traits(self) -> Traits: ...

    def size(self, old: Array) -> Array:
        """The new sizes. The plan asks too, with NaN for a length that it does not know."""
        return old

    @abstractmethod
    def mapping(self, old: Array, new: Array, draws: Array) -> Array:
        """(N, 3, 3), from old coordinates to new. Raises DataError if a frame does not suit the step."""

    def choices(self, flow: Flow) -> Host:
        """What `mapping` gets as `draws`: `draw_count` numbers for each capture."""
        return flow.draws(self.draw_count) if self.draw_count else Host(lambda: None)

    def padding(self) -> tuple[float, ...]:
        return ()

    def may_move(self, old: Array) -> bool:
        """Whether any draw changes a frame of one of these sizes."""
        try:
            new = self._checked_size(old)
            ends = (self.mapping(old, new, np.full((len(old), self.draw_count), draw)) for draw in _EXTREME_DRAWS)
            return any(moves(np.broadcast_to(each, (len(old), 3, 3)), old, new).any() for each in ends)
        except DataError:
            return True

    def prepare(self, flow: Flow) -> None:
        """Whatever else the step does, before it moves the columns."""

    def apply(self, flow: Flow) -> None:
        left = {flow.column(name).name for name in several(self.leave)}
        fill = self.padding()
        if not self.may_move(_ODD_SIZES):
            return
        self.prepare(flow)
        draws, all_views = self.choices(flow), views(flow)
        if len(all_views) < 2:
            size = flow.frame_size()
            warps = [(view, self._warp(flow, view, size, draws, fill)) for view in all_views]
            warps = [(view, warp) for view, warp in warps if not left.issuperset(view.names)]
        else:
            warps = list(self._warps_of_several(flow, all_views, left, draws, fill))
        follow(flow, warps, {name for view in all_views for name in view.names}, self.name, left)
        flow.size = warps[0][1].new if len(all_views) == len(warps) == 1 else None

    def _warps_of_several(
        self, flow: Flow, all_views: Sequence[View], left: set[str], draws: Host, fill: tuple[float, ...]
    ) -> Iterator[tuple[View, Warp]]:
        """Each camera's frame has its own size. One that does not suit the step is an error only if it is used."""
        for view in all_views:
            sound = [name for name in view.names if not (name in left or flow.entries[name].fault)]
            if all(map(flow.lacks, sorted(sound, key=lambda name: name != view.camera))):
                continue
            try:
                yield view, self._warp(flow, view, frame_of(flow, view), draws, fill)
            except PipelineError as error:
                for name in sound:
                    flow.spoil(name, f"({self.name}) cannot move '{name}'. {error}")

    def _warp(self, flow: Flow, view: View, old: Size, draws: Host, fill: tuple[float, ...]) -> Warp:
        known, traits = np.array([[old.width, old.height]], float), self.traits()
        is_known = not np.isnan(known).any()
        try:
            planned = self._checked_size(known)
            if is_known:
                self.mapping(known, planned, np.full((1, self.draw_count), 0.5))
        except DataError as error:
            raise PipelineError(str(error)) from None
        width, height = (None if np.isnan(length) else int(length) for length in planned[0])
        new = Size(width, height, Host(self._checked_size, old.values))
        mappings = Host(
            lambda old, new, draws: np.broadcast_to(self.mapping(old, new, draws), (len(old), 3, 3)),
            *(old.values, new.values, draws),
        )
        if traits.is_aligned:
            no_turns, turns = None, Host(aligned_turns, mappings)
        elif no_turns := NO_PINHOLE if traits.shears else _why_no_camera(flow, view):
            turns = Host(lambda mappings: np.full((len(mappings), 2, 2), np.nan), mappings)
        else:
            turns = Host(camera_turns, mappings, new.values, flow.records(view.camera or ""))
        return Warp(old, new, mappings, turns, traits, fill, no_turns, is_known and not self.may_move(known))

    def _checked_size(self, old: Array) -> Array:
        new = np.broadcast_to(self.size(old), old.shape).astype(float)
        if (new > MAX_SIDE).any():
            raise DataError(f"The new frame would have a side of {np.nanmax(new):,.0f}, and the limit is {MAX_SIDE:,}.")
        return new


def _why_no_camera(flow: Flow, view: View) -> str | None:
    if view.camera in flow.entries and not flow.entries[view.camera].fault and not flow.lacks(view.camera):
        return None
    return view.doubt or "It can be turned only with its camera, and there is none. Leave it out with 'keep'."


class Padding(Geometric):
    """A geometric step that may reach outside the frame. There, every column but the picture gets "no data"."""

    fill: int | Sequence[int] | None = setting(
        "The picture's padding: grey, or [r, g, b]. By default it is 0, also after `normalize`.",
        default=None,
        least=0,
        most=255,
    )

    def padding(self) -> tuple[float, ...]:
        if self.fill is None:
            return ()
        fill = tuple(np.ravel(self.fill).tolist())
        if len(fill) not in (1, 3):
            raise PipelineError(f"'fill' must be one number or three, not {len(fill)}.")
        return fill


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
    antialias: bool = setting(ANTIALIAS_HELP, default=False)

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


class Letterbox(Padding, name="letterbox"):
    """Scale the frame to fit a size with its proportions kept, and centre it there between two bars."""

    width: int = side("The new width.")
    height: int = side("The new height.")
    antialias: bool = setting(ANTIALIAS_HELP, default=False)

    def traits(self) -> Traits:
        return Traits(pads=True, antialias=self.antialias)

    def size(self, old: Array) -> Array:
        return np.array([self.width, self.height])

    def mapping(self, old: Array, new: Array, draws: Array) -> Array:
        inner = rounded(old * (new / old).min(axis=1, keepdims=True))
        return scalings(inner / old, (new - inner) // 2)


class Pad(Padding, name="pad"):
    """Add a border: of a thickness on each side, or up to a size, or up to a multiple."""

    left: int = setting("Pixels to add on the left.", default=0, least=0, most=MAX_SIDE)
    top: int = setting("Pixels to add above.", default=0, least=0, most=MAX_SIDE)
    right: int = setting("Pixels to add on the right.", default=0, least=0, most=MAX_SIDE)
    bottom: int = setting("Pixels to add below.", default=0, least=0, most=MAX_SIDE)
    width: int | None = side("Then pad to this width, if the frame is narrower.", default=None)
    height: int | None = side("Then pad to this height, if the frame is lower.", default=None)
    multiple_of: int = side("Then pad each side to a multiple of this.", default=1)
    center: bool = setting("Share that padding between opposite sides, not only right and below.", default=False)

    def __post_init__(self) -> None:
        if not any((self.left, self.top, self.right, self.bottom, self.width, self.height, self.multiple_of - 1)):
            raise PipelineError("Give 'left', 'top', 'right' or 'bottom', or 'width' and 'height', or 'multiple_of'.")

    def traits(self) -> Traits:
        return Traits(whole_pixels=True, pads=True)

    def _bordered(self, old: Array) -> Array:
        return np.add(old, (self.left + self.right, self.top + self.bottom))

    def size(self, old: Array) -> Array:
        least = np.maximum(self._bordered(old), (self.width or 0, self.height or 0))
        return np.multiply(np.ceil(least / self.multiple_of), self.multiple_of)

    def mapping(self, old: Array, new: Array, draws: Array) -> Array:
        return matrices(np.eye(2), (new - self._bordered(old)) // 2 * self.center + (self.left, self.top))
