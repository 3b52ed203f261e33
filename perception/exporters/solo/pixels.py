"""A capture's tensors as the files that Unity would have written."""

from collections.abc import Mapping, Sequence

import numpy as np

from gtpipe.perception.codecs.colors import BACKGROUND, OPAQUE, spare_colors, unlisted_color
from gtpipe.perception.codecs.encoders import encode_exr, encode_png, painted
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.kinds import Kind


def image_file(rgb: Array, alpha: Array | None) -> bytes:
    has_alpha = alpha is not None and alpha.shape == rgb.shape[:2]
    return encode_png(
        np.dstack([rgb, alpha if has_alpha and alpha is not None else np.full(rgb.shape[:2], OPAQUE, np.uint8)])
    )


def mask_file(ids: Array, listed: Mapping[int, Sequence[int]]) -> bytes:
    """An id that is not listed is painted all the same, as Unity paints objects outside a labeler's table."""
    spares = spare_colors(set(map(tuple, listed.values())))

    def color_of(id_: int) -> Sequence[int]:
        return BACKGROUND if id_ == 0 else unlisted_color(id_) if id_ < 0 else listed.get(id_) or next(spares)

    return encode_png(painted(ids, color_of))


def float_file(values: Array, kind: Kind, is_early: bool) -> bytes:
    """Alpha says where there is a surface, but is 1 throughout for normals and before SOLO 1.0."""
    channels = values.reshape(*values.shape[:2], -1)
    rgba = np.zeros((*values.shape[:2], 4), np.float32)
    rgba[..., : channels.shape[2]] = channels
    rgba[..., 3] = 1 if is_early or kind == kinds.NORMAL else channels.any(axis=2)
    return encode_exr(rgba)
