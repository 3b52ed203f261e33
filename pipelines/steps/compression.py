"""`jpeg`: the losses of JPEG compression. Its entropy coding loses nothing, and is left out."""

import functools
import operator

import numpy as np

from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.steps.declaration import Span, between, setting, span
from gtpipe.pipelines.steps.photometric import ImageStep, luma
from gtpipe.pipelines.trace import Flow, Host, Size, Symbol, fed, stack
from gtpipe.pipelines.trace.expressions import to_bytes
from gtpipe.sentis.ops.grids import BLOCK, cut_like, doubled, from_blocks, halved, stored, to_blocks

# The quantisation tables of the JPEG standard's annex K, which libjpeg uses at a quality of 50.
_LUMA_STEPS = [
    [16, 11, 10, 16, 24, 40, 51, 61],
    [12, 12, 14, 19, 26, 58, 60, 55],
    [14, 13, 16, 24, 40, 57, 69, 56],
    [14, 17, 22, 29, 51, 87, 80, 62],
    [18, 22, 37, 56, 68, 109, 103, 77],
    [24, 35, 55, 64, 81, 104, 113, 92],
    [49, 64, 78, 87, 103, 121, 120, 101],
    [72, 92, 95, 98, 112, 100, 103, 99],
]
_CHROMA_STEPS = np.pad(
    [[17, 18, 24, 47], [18, 21, 26, 66], [24, 26, 56, 99], [47, 66, 99, 99]], (0, 4), constant_values=99
)
_FREQUENCIES, _PLACES = np.indices((BLOCK, BLOCK))
_DCT = np.cos((_PLACES + 0.5) * _FREQUENCIES * np.pi / BLOCK) * np.where(_FREQUENCIES, 0.5, 0.125**0.5)
_MIDDLE = 128
_BLUE_SCALE, _RED_SCALE = 1.772, 1.402


class Jpeg(ImageStep, name="jpeg"):
    """Augmentation: change the image as saving it as a JPEG and opening it again does.

    It follows libjpeg, which Pillow and OpenCV use, to within 1 level on average. Put it after other augmentations.
    """

    quality: Span = setting("libjpeg's quality: one number, or [lowest, highest].", default=(50, 95), least=1, most=100)
    subsample: bool = setting("Keep the colours at half the width and height (4:2:0), as most files do.", default=True)

    def change(self, flow: Flow, image: Symbol, size: Size) -> Symbol:
        lowest, highest = map(round, span(self.quality))
        qualities = Host(lambda draws: between((lowest, highest + 1), draws[:, 0]).astype(int), flow.draws(1))
        steps = [fed(Host(_steps, qualities, table=each), [BLOCK, BLOCK]) for each in (_LUMA_STEPS, _CHROMA_STEPS)]
        image = to_bytes(image).apply(stored)
        grey = luma(image)
        # libjpeg rounds these two down from a half.
        chroma = (stack([(image[2] - grey) / _BLUE_SCALE, (image[0] - grey) / _RED_SCALE]) + (_MIDDLE + 0.4999)).floor()
        if self.subsample:
            small = _compressed(chroma.apply(stored).apply(halved).floor().apply(stored), steps[1])
            chroma = small.apply(stored).apply(doubled, image).floor().apply(stored)
        else:
            chroma = _compressed(chroma, steps[1]).apply(cut_like, image)
        grey = _compressed(to_bytes(grey)[None].apply(stored), steps[0]).apply(stored).apply(cut_like, image)[0]
        blue, red = chroma - _MIDDLE
        channels = [red * _RED_SCALE, blue * -0.34414 + red * -0.71414, blue * _BLUE_SCALE]
        return to_bytes(stack(channels) + grey)


def _steps(qualities: Array, table: Array) -> Array:
    """A quantisation table, scaled for each quality as libjpeg does."""
    percents = np.where(qualities < 50, 5000 // qualities, 200 - 2 * qualities)
    return np.asarray(((percents[:, None, None] * table + 50) // 100).clip(1, 255))


def _compressed(planes: Symbol, steps: Symbol) -> Symbol:
    """(C, H, W) after their blocks' frequencies are rounded to the steps. The result has whole blocks."""
    frequencies = _transformed((planes - _MIDDLE).apply(to_blocks), _DCT)
    # libjpeg has them in eighths. Rounding alike settles the many ties in flat areas as it does.
    eighths, steps = (frequencies * 8).round(), steps[..., None]
    rounded = ((abs(eighths) + steps * 4) / (steps * 8)).floor() * steps * eighths.apply("sign")
    blocks = _transformed(rounded.apply(stored), _DCT.T)
    return to_bytes(blocks + _MIDDLE).apply(stored).apply(from_blocks)


def _transformed(blocks: Symbol, matrix: Array) -> Symbol:
    """Multiply each block's columns by the matrix, and then its rows."""
    terms = (blocks[:, :, at, None] * matrix[:, at, None, None] for at in range(BLOCK))
    down = functools.reduce(operator.add, terms).apply(stored)
    return functools.reduce(operator.add, (down[:, :, :, at, None] * matrix[:, at, None] for at in range(BLOCK)))
