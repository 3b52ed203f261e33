"""Steps that scale or pad the frame, and lose none of it."""

import numpy as np

from gtpipe.errors import PipelineError
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.steps.declaration import MAX_SIDE, setting, side
from gtpipe.pipelines.steps.geometric import ANTIALIAS_HELP, Geometric, Padding, Sized, rounded
from gtpipe.pipelines.transforms.geometry.warp import Traits, matrices, scalings


class Resize(Geometric, name="resize"):
    """Resize the image, and every label with it.

    Give `width` and `height` for an exact size. To keep the aspect ratio, give just one of them, or `scale`, or
    `longest_side`. Images are interpolated bilinearly; masks, depth and normals take the nearest pixel. Boxes are
    scaled: add `boxes_from_mask` to make them tight on the resized mask.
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


class Letterbox(Sized, Padding, name="letterbox"):
    """Resize to fit a size with the aspect ratio kept, and pad the rest evenly on both sides, as YOLO does."""

    antialias: bool = setting(ANTIALIAS_HELP, default=False)

    def traits(self) -> Traits:
        return Traits(pads=True, antialias=self.antialias)

    def mapping(self, old: Array, new: Array, draws: Array) -> Array:
        inner = rounded(old * (new / old).min(axis=1, keepdims=True))
        return scalings(inner / old, (new - inner) // 2)


class Pad(Padding, name="pad"):
    """Add a border: a number of pixels on each side, or up to a size, or up to a multiple such as 32."""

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
        shift = (new - self._bordered(old)) // 2 if self.center else 0
        return matrices(np.eye(2), np.add(shift, (self.left, self.top)))
