"""Steps that mirror, rotate or shear the frame."""

from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, Literal

import numpy as np
import numpy.typing as npt

from gtpipe.errors import PipelineError
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.steps.declaration import Span, TableOf, between, setting, side, span
from gtpipe.pipelines.steps.geometric import Geometric, Padding
from gtpipe.pipelines.steps.keypoints import declare_pairs
from gtpipe.pipelines.steps.randomness import RandomStep
from gtpipe.pipelines.trace import Flow
from gtpipe.pipelines.transforms.geometry.warp import Traits, about_centres, matrices

_Pairs = Sequence[Sequence[str]] | Sequence[Sequence[int]] | Annotated[Mapping[str, str], TableOf(str)]


class Flip(Geometric, name="flip"):
    """Mirror the image and every label.

    Left and right keypoints swap by name; if their names do not tell which they are, give `pairs`. Normals, points, 3D
    boxes, the principal point and the camera's pose are mirrored too. Each object is also mirrored about its own x
    axis, so that rotations stay proper. That is no pose of its 3D model, so the BOP export refuses flipped data.
    """

    direction: Literal["horizontal", "vertical"] = setting("Left to right, or top to bottom.", default="horizontal")
    pairs: _Pairs | None = setting(
        "Joints that swap, besides those whose names show it, as [['port', 'starboard']] or by index. "
        "With [], no others do.",
        default=None,
    )

    def __post_init__(self) -> None:
        joints = [joint for pair in self._pairs() for joint in pair]
        if any(len(pair) != 2 for pair in self._pairs()) or len(set(joints)) < len(joints):
            raise PipelineError("Each of 'pairs' must be two joints, and no joint may be named twice.")

    def _pairs(self) -> Sequence[Sequence[str | int]]:
        return list(self.pairs.items()) if isinstance(self.pairs, Mapping) else self.pairs or ()

    def traits(self) -> Traits:
        return Traits(whole_pixels=True, mirrors=True, always_mirrors=True)

    def prepare(self, flow: Flow) -> None:
        if self.pairs is not None:
            declare_pairs(flow, self._pairs())

    def mapping(self, old: Array, new: Array, draws: Array) -> Array:
        return about_centres(np.diag([-1, 1] if self.direction == "horizontal" else [1, -1]), old, new)


class RandomFlip(Flip, RandomStep, name="random_flip"):
    """Augmentation: mirror a random share of the captures, as `flip` does."""

    probability: float = setting("The probability that a capture is mirrored.", default=0.5, least=0, most=1)


class Rotate90(Geometric, name="rotate90"):
    """Rotate by a multiple of 90 degrees, as if the camera had rolled. No pixel is lost or interpolated."""

    turns: int = setting("How many times to rotate by 90 degrees counter-clockwise. Negative is clockwise.", default=1)

    def traits(self) -> Traits:
        return Traits(whole_pixels=True, quarter_turns=True, transposes=self.turns % 2 == 1)

    def size(self, old: Array) -> Array:
        return old[:, ::-1] if self.turns % 2 else old

    def mapping(self, old: Array, new: Array, draws: Array) -> Array:
        return about_centres(np.linalg.matrix_power([[0, 1], [-1, 0]], self.turns % 4), old, new)


class AffineStep(Padding):
    """An affine step, which may give the frame another size."""

    width: int | None = side("The new width. By default, the old.", default=None)
    height: int | None = side("The new height. By default, the old.", default=None)

    def size(self, old: Array) -> Array:
        wanted = np.array([self.width, self.height], float)
        return np.where(np.isnan(wanted), old, wanted)


def _affine(old: Array, new: Array, shift: npt.ArrayLike, angle: Array, scale: Array, shear: Array) -> Array:
    """Shear along x, then rotate and scale about the centre, then shift."""
    cos, sin, slant = np.cos(np.radians(angle)), np.sin(np.radians(angle)), np.tan(np.radians(shear))
    linear = np.moveaxis(np.array([[cos, sin - cos * slant], [-sin, cos + sin * slant]]) * scale, -1, 0)
    return matrices(np.eye(2), shift) @ about_centres(linear, old, new)


class Affine(AffineStep, name="affine"):
    """Rotate, scale, shear and shift the image about its centre, by fixed amounts.

    A rotation is a roll of the camera, so 3D labels follow it. No pinhole camera can follow a shear, or a rotation of
    pixels that are not square: with either, use `keep` to leave out the camera and the 3D columns.
    """

    angle: float = setting("Degrees, counter-clockwise.", default=0.0)
    scale: float = setting("A factor for both sides.", default=1.0, least=1e-3, most=1e3)
    shear: float = setting("Degrees that upright lines lean to the right.", default=0.0, least=-89, most=89)
    x: float = setting("Pixels to shift right.", default=0.0, least=-1e6, most=1e6)
    y: float = setting("Pixels to shift down.", default=0.0, least=-1e6, most=1e6)

    def traits(self) -> Traits:
        return Traits(crops=True, pads=True, rotates=self.angle != 0, shears=self.shear != 0)

    def mapping(self, old: Array, new: Array, draws: Array) -> Array:
        angle, scale, shear = np.array([[self.angle], [self.scale], [self.shear]])
        return _affine(old, new, (self.x, self.y), angle, scale, shear)


class RandomAffine(AffineStep, RandomStep, name="random_affine"):
    """Augmentation: `affine` with random values for each capture.

    Each setting is [lowest, highest]. For `angle`, `shear` and `shift`, one number x means [-x, x]. A capture that
    `probability` passes over is only cut or padded to the new size, about its centre.
    """

    angle: Span = setting("Degrees, counter-clockwise.", default=0.0)
    scale: Span = setting("A factor for both sides.", default=1.0, least=1e-3, most=1e3)
    shear: Span = setting("Degrees.", default=0.0, least=-89, most=89)
    shift: Span = setting("How far to shift, as a share of the new width and height.", default=0.0, least=-1, most=1)
    draw_count: ClassVar[int] = 5

    def traits(self) -> Traits:
        return Traits(crops=True, pads=True, rotates=any(span(self.angle)), shears=any(span(self.shear)))

    def mapping(self, old: Array, new: Array, draws: Array) -> Array:
        angle, scale, shear = map(between, [span(self.angle, 0), span(self.scale), span(self.shear, 0)], draws.T)
        return _affine(old, new, between(span(self.shift, 0), draws[:, 3:]) * new, angle, scale, shear)
