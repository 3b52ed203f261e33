"""The base classes of geometric steps. Each step decides a size and a mapping, and every column follows it."""

import dataclasses
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np

from gtpipe.errors import DataError, PipelineError
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.steps.declaration import MAX_SIDE, BuiltInStep, checked_color, setting, several, side
from gtpipe.pipelines.steps.randomness import RandomStep
from gtpipe.pipelines.trace import NOTHING, Flow, Host, Size
from gtpipe.pipelines.transforms.branches import matrices_in_rows
from gtpipe.pipelines.transforms.geometry.follow import follow
from gtpipe.pipelines.transforms.geometry.warp import NO_PINHOLE, Traits, Warp, matrices, moves
from gtpipe.pipelines.transforms.views import View, views

ANTIALIAS_HELP = "When shrinking, average all the pixels that become one, as Pillow does. Slower, but without aliasing."
_EXTREME_DRAWS = 0.0, np.nextafter(1.0, 0.0)
# A step that changes neither of these frames changes none.
_ODD_SIZES = np.array([[1.0, 1.0], [10007.0, 20011.0]])


class Geometric(BuiltInStep):
    """A step that maps pixel coordinates. A subclass gives `traits`, `mapping`, and perhaps `size`.

    Sizes are (N, 2) arrays of width and height, a row for each capture.
    """

    leave: str | Sequence[str] = setting(
        "Columns not to move: tensors, files, a second image, or all of a second camera's. "
        "A label that is left cannot be used or kept.",
        default=(),
    )
    draw_count: ClassVar[int] = 0
    moves_labels: ClassVar[bool] = True
    passes_over_itself: ClassVar[bool] = True

    @abstractmethod
    def traits(self) -> Traits:
        """What the mapping may do, which decides how each column has to follow."""

    def size(self, old: Array) -> Array:
        """The new sizes. The plan asks too, with NaN for a length that it does not know."""
        return old

    @abstractmethod
    def mapping(self, old: Array, new: Array, draws: Array) -> Array:
        """(N, 3, 3), from old coordinates to new. Raises DataError if a frame does not suit the step."""

    def plain_mapping(self, old: Array, new: Array, draws: Array) -> Array:
        """As `mapping`, for captures that the step passes over. It must be the identity where the size stays."""
        return matrices(np.eye(2), np.round((new - old) / 2))

    def keeps_size(self, flow: Flow) -> bool:
        known = np.array(list(flow.sizes()), float)
        old = _ODD_SIZES if not len(known) or np.isnan(known).any() else known
        return bool((self.size(old) == old).all())

    def choices(self, flow: Flow) -> Host:
        """What `mapping` gets as `draws`: `draw_count` numbers for each capture."""
        return flow.draws(self.draw_count) if self.draw_count else NOTHING

    def padding(self) -> tuple[float, ...]:
        """The colour of the image's padding, if the user chose one."""
        return ()

    def mask_padding(self) -> int:
        """The id of the padding in semantic masks."""
        return 0

    def may_move(self, old: Array) -> bool:
        """Whether any draw changes a frame of one of these sizes."""
        try:
            new = self._checked_size(old)
            ends = (self._mappings(old, new, np.full((len(old), self.draw_count), draw)) for draw in _EXTREME_DRAWS)
            return any(moves(each, old, new).any() for each in ends)
        except DataError:
            return True

    def prepare(self, flow: Flow) -> None:
        """Do whatever else the step does, before it moves the columns."""

    def apply(self, flow: Flow) -> None:
        left = {flow.column(name).name for name in several(self.leave)}
        self.padding()  # checks it
        is_never_chosen = isinstance(self, RandomStep) and self.probability == 0
        if not self.may_move(_ODD_SIZES) or (is_never_chosen and self.keeps_size(flow)):
            return
        self.prepare(flow)
        draws, all_views = self.choices(flow), views(flow)
        if len(all_views) < 2:
            size = flow.frame_size()
            warps = [(view, self._warp(flow, view, size, draws)) for view in all_views]
            warps = [(view, warp) for view, warp in warps if not left.issuperset(view.names)]
        else:
            warps = list(self._warps_of_several(flow, left, draws))
        follow(flow, warps, left)
        flow.state.reorientations += [warp.in_plane for _, warp in warps[:1] if warp.traits.moves_3d]
        flow.state.size = warps[0][1].new if len(all_views) == len(warps) == 1 else None

    def _warps_of_several(self, flow: Flow, left: set[str], draws: Host) -> Iterator[tuple[View, Warp]]:
        """Make a warp for each camera's frame. One that does not suit the step is an error only if it is used."""
        for view in views(flow):
            sound = [name for name in view.names if not (name in left or flow.entries[name].fault)]
            if all(map(flow.lacks, sorted(sound, key=lambda name: name != view.camera))):
                continue
            try:
                yield view, self._warp(flow, view, _frame_of(flow, view), draws)
            except PipelineError as error:
                for name in sound:
                    flow.invalidate(name, f"cannot move '{name}'. {error}")

    def _warp(self, flow: Flow, view: View, old: Size, draws: Host) -> Warp:
        known, traits, new = np.array([[old.width, old.height]], float), self.traits(), self._new_size(old)
        if is_known := not np.isnan(known).any():
            planned = self._checked_size(known)
            try:
                traits.check(self._mappings(known, planned, np.full((1, self.draw_count), 0.5)), known, planned)
            except DataError as error:
                raise PipelineError(str(error)) from None
        mappings = Host(self._mappings, old.values, new.values, draws)
        if chosen := flow.chosen():
            mappings = Host(self._where_chosen, chosen, mappings, old.values, new.values, draws)
            # Rows become columns in some captures only, so the kernels must take any angle.
            rotates = traits.rotates or traits.transposes
            traits = dataclasses.replace(traits, always_mirrors=False, transposes=False, rotates=rotates)
        why_not = None if traits.is_aligned else _why_no_pinhole(flow, view, traits)
        camera = None if traits.is_aligned or why_not else flow.records(view.camera or "")
        is_idle = is_known and not self.may_move(known)
        return Warp(old, new, mappings, traits, self.padding(), camera, why_not, is_idle, self.mask_padding())

    def _new_size(self, old: Size) -> Size:
        try:
            planned = self._checked_size(np.array([[old.width, old.height]], float))
        except DataError as error:
            raise PipelineError(str(error)) from None
        width, height = (None if np.isnan(length) else int(length) for length in planned[0])
        return Size(width, height, Host(self._checked_size, old.values))

    def _mappings(self, old: Array, new: Array, draws: Array) -> Array:
        mappings = np.empty((len(old), 3, 3))
        mappings[:] = self.mapping(old, new, draws)
        return mappings

    def _where_chosen(self, chosen: Array, mappings: Array, old: Array, new: Array, draws: Array) -> Array:
        return matrices_in_rows(chosen, mappings, self.plain_mapping(old, new, draws))

    def _checked_size(self, old: Array) -> Array:
        new = np.broadcast_to(self.size(old), old.shape).astype(float)
        if (new > MAX_SIDE).any():
            raise DataError(f"The new frame would have a side of {np.nanmax(new):,.0f}, and the limit is {MAX_SIDE:,}.")
        return new


def _frame_of(flow: Flow, view: View) -> Size:
    """The size of a view's frame, in a row that has several."""
    if view.camera and flow.is_usable(view.camera):
        return flow.frame_size(flow.entries[view.camera].column)
    for name in view.names:
        size = flow.entries[name].size
        if size and not view.doubt and flow.is_usable(name) and not flow.lacks(name):
            return size
    return flow.frame_size()


def _why_no_pinhole(flow: Flow, view: View, traits: Traits) -> str | None:
    """Why no camera can follow a step that rotates or shears, if the plan can tell."""
    if traits.shears:
        return NO_PINHOLE
    if view.camera and flow.is_usable(view.camera) and not flow.lacks(view.camera):
        return None
    if view.camera in flow.entries and (fault := flow.entries[view.camera].fault):
        return f"It can be rotated only with its camera. {fault}"
    return view.doubt or "It can be rotated only with its camera, and there is none. Leave it out with 'keep'."


class Sized(Geometric):
    """A geometric step whose result has one size."""

    width: int = side("The new width.")
    height: int = side("The new height.")

    def size(self, old: Array) -> Array:
        return np.array([self.width, self.height])


class Padding(Geometric):
    """A geometric step that may reach outside the frame. There, a column gets "no data" or what the user chose."""

    fill: int | Sequence[int] | None = setting(
        "The colour of the padding, 0 to 255: a grey level, or [r, g, b]. By default 0, also after `normalize`.",
        default=None,
        least=0,
        most=255,
    )
    mask_fill: int = setting(
        "The id of the padding in semantic masks: give your loss's `ignore_index`, such as -1 or 255. "
        "Instance masks then get -1. With 0, padding is background.",
        default=0,
        least=-(2**31),
        most=2**31 - 1,
    )

    def mask_padding(self) -> int:
        return self.mask_fill

    def padding(self) -> tuple[float, ...]:
        return () if self.fill is None else checked_color("fill", self.fill)


def rounded(sizes: Array) -> Array:
    """Round sizes to integers, of at least 1."""
    return np.asarray(np.maximum(np.floor(sizes + 0.5), 1))
