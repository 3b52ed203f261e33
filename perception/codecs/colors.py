"""Turning the colours of a mask into ids, and splitting RGBA, each in one pass over the pixels."""

import colorsys
import functools
import math
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import chain, product

import numpy as np

from gtpipe._jit import kernel
from gtpipe.perception.io.source_files import Damage
from gtpipe.perception.model.element_type import Array

BACKGROUND = (0, 0, 0, 255)
OPAQUE = 255


def colors_to_ids(pixels: Array, colors: Iterable[Sequence[int]], ids: Sequence[int], out: Array) -> None:
    """Fill `out` from RGB or RGBA bytes. Background is 0; of ids that share a colour, the lowest wins.

    A colour that is not listed gives a negative id, which `unlisted_color` turns back.
    """
    palette = np.frombuffer(bytearray(chain(BACKGROUND, *colors)), np.uint8).reshape(-1, 4)
    packed = palette.view(np.uint32).reshape(-1)
    if pixels.shape[2] == 3:
        distinct = len(np.unique(packed))
        palette[:, 3] = OPAQUE
        if len(np.unique(packed)) < distinct:
            raise Damage("the mask has no alpha channel, and some of its colours differ in alpha alone")
        pixels = np.dstack([pixels, np.full(pixels.shape[:2], OPAQUE, np.uint8)])
    palette_ids = np.array([0, *ids], np.int32)
    order = np.lexsort((palette_ids, packed))
    _look_up(pixels.reshape(-1).view(np.uint32), packed[order], palette_ids[order], out.reshape(-1))


def unlisted_color(negative_id: int) -> tuple[int, int, int, int]:
    """Return the colour behind a negative id.

    The id has 31 bits, so alpha's top bit is lost. It is taken to be set, unless the alpha may be 0.
    """
    red, green, blue, transparency = (~negative_id).to_bytes(4, "little")
    return red, green, blue, OPAQUE - transparency if transparency < 127 else 0


def is_instance_color(color: tuple[int, ...]) -> bool:
    """Say whether Unity could have given an object this colour, as far as rounding lets one tell."""
    # From the 1,025th object on, it counts in the bytes of an almost black colour that is not quite opaque.
    return (color[3] == OPAQUE - 1 and color[0] < 64) or color in _instance_palette()


@functools.cache
def _instance_palette() -> set[tuple[int, ...]]:
    """List 64 hues a golden angle apart at 16 brightnesses, each channel rounded both ways."""
    hues = [hue * (1 + 5**0.5) / 2 % 1 for hue in range(64)]
    exact = (colorsys.hsv_to_rgb(hue, 1, 255 - 15 * level) for level in range(16) for hue in hues)
    return {
        (*rounded, OPAQUE)
        for channels in exact
        for rounded in product(*((math.floor(each), math.ceil(each)) for each in channels))
    }


def spare_colors(used: Container[tuple[int, ...]]) -> Iterator[tuple[int, int, int, int]]:
    """Yield opaque colours that are easy to tell apart, none of them twice, used or the background's."""
    for number in range(1, 2**24):
        red, green, blue = (number * 0x9E3779 % 2**24).to_bytes(3, "little")  # odd, so no number repeats
        if (color := (red, green, blue, OPAQUE)) not in used:
            yield color


def copy_rgb(pixels: Array, out: Array) -> None:
    """Fill `out` with the colour of RGB or RGBA bytes."""
    if pixels.shape[2] == 3:
        out[...] = pixels
    else:
        _drop_alpha(pixels.reshape(-1), out.reshape(-1))


def alpha_plane(pixels: Array) -> Array | None:
    """Return the alpha of RGB or RGBA bytes, or None if all are opaque."""
    if pixels.shape[2] == 3:
        return None
    alpha = np.empty(pixels.shape[:2], np.uint8)
    return None if _take_alpha(pixels.reshape(-1).view(np.uint32), alpha.reshape(-1)) == OPAQUE else alpha


@kernel("void(uint32[::1], uint32[::1], int32[::1], int32[::1])")
def _look_up(pixels: Array, sorted_colors: Array, ids: Array, out: Array) -> None:
    color, found = sorted_colors[0], ids[0]
    for index in range(len(pixels)):
        # Masks are made of runs, so the search happens only at edges.
        if pixels[index] != color:
            color = pixels[index]
            at = min(int(np.searchsorted(sorted_colors, color)), len(ids) - 1)
            found = ids[at] if sorted_colors[at] == color else -1 - ((color ^ 0x7F000000) & 0x7FFFFFFF)
        out[index] = found


@kernel("void(uint8[::1], uint8[::1])")
def _drop_alpha(rgba: Array, rgb: Array) -> None:
    for x in range(len(rgba) // 4):
        for channel in range(3):
            rgb[3 * x + channel] = rgba[4 * x + channel]


@kernel("uint8(uint32[::1], uint8[::1])")
def _take_alpha(pixels: Array, alpha: Array) -> int:
    """Fill `alpha`, and return the bits that every value of it has."""
    common = 0xFF
    for index in range(len(pixels)):
        alpha[index] = pixels[index] >> 24
        common &= pixels[index] >> 24
    return common
