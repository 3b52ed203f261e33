"""A capture's tensors as the files that Unity would have written."""

from collections.abc import Mapping, Sequence

import numpy as np
import numpy.typing as npt

from gtpipe.perception.codecs.colors import BACKGROUND, OPAQUE, spare_colors, unlisted_color
from gtpipe.perception.codecs.encoders import encode_exr, encode_png, painted
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.kinds import Kind


def image_file(rgb: npt.ArrayLike, alpha: npt.ArrayLike | None) -> bytes:
    """An RGBA PNG, which is opaque unless there is an alpha of the image's size."""
    colors = np.asarray(rgb)
    if alpha is None or np.shape(alpha) != colors.shape[:2]:
        alpha = np.full(colors.shape[:2], OPAQUE, np.uint8)
    return encode_png(np.dstack([colors, np.asarray(alpha)]))


def mask_file(ids: Array, listed: Mapping[int, Sequence[int]]) -> bytes:
    """A mask in the `listed` colours. Other ids are painted too, as Unity paints objects outside its table."""
    spares = spare_colors(set(map(tuple, listed.values())))

    def color_of(id_: int) -> Sequence[int]:
        if id_ > 0:
            return listed.get(id_) or next(spares)
        return unlisted_color(id_) if id_ else BACKGROUND

    return encode_png(painted(ids, color_of))


def float_file(values: Array, kind: Kind, is_early: bool) -> bytes:
    """An EXR file. Its alpha says where there is a surface, but is 1 throughout for normals and before SOLO 1.0."""
    channels = values.reshape(*values.shape[:2], -1)
    rgba = np.zeros((*values.shape[:2], 4), np.float32)
    rgba[..., : channels.shape[2]] = channels
    rgba[..., 3] = 1 if is_early or kind == kinds.NORMAL else channels.any(axis=2)
    return encode_exr(rgba)
