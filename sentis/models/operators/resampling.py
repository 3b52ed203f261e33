"""Resize and the other operators that read between pixels.

Resize works on one axis after another. For each it makes tables of the places and weights that each result reads, so
every mode and coordinate rule is the same few gathers.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from gtpipe.sentis.graph.expr import INT_MAX
from gtpipe.sentis.graph.tracing import TracingOps
from gtpipe.sentis.models.folding import Known
from gtpipe.sentis.models.operators.declaration import operator
from gtpipe.sentis.models.operators.layout import along
from gtpipe.sentis.ops.declaration import Builder, Floats, Ints, Numbers, Operand, require, stage
from gtpipe.sentis.shape import wrap_axes
from gtpipe.sentis.storage import HostArray
from gtpipe.sentis.symbolic import SymbolicTensorShape

_Transform = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
_Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
_ROUNDINGS: dict[str, Callable[[HostArray], Any]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
# Before this opset, Resize is Upsample under another name, with the scales as its second input.
_FULL_RESIZE_FROM = 11
_MOST_LENGTH = 1 << 24


def _coordinates(size: int, length: int, span: float, transform: str, roi: Sequence[float]) -> HostArray:
    """Find where in an axis of `size` each of `length` results lies. `span` is that length before rounding."""
    at = np.arange(length, dtype=np.float64)
    if transform in ("align_corners", "tf_crop_and_resize"):
        start, end = roi if transform == "tf_crop_and_resize" else (0, 1)
        if length == 1:
            return at + (start + end) * (size - 1) / 2 * (transform == "tf_crop_and_resize")
        return start * (size - 1) + at * (end - start) * (size - 1) / (length - 1)
    half = 0 if transform == "asymmetric" or (transform == "pytorch_half_pixel" and length == 1) else 0.5
    shift = {"tf_half_pixel_for_nn": 0.5, "half_pixel_symmetric": size / 2 * (1 - length / span)}.get(transform, 0)
    # A scale is a float32. In float64, 1 over the scale 1/3 is just under 3, and `floor` would take the wrong pixel.
    scaled = ((at + half) * size / span + shift).astype(np.float32)
    return scaled.astype(np.float64) - half


def _taps(coordinates: HostArray, cubic_coeff: float | None, shrink: float) -> tuple[HostArray, HostArray]:
    """Return places and weights, a row for each tap, of a linear or cubic filter that is 1 / `shrink` times as wide."""
    reach = math.ceil((1 if cubic_coeff is None else 2) / shrink)
    places = np.floor(coordinates) + np.arange(1 - reach, 1 + reach)[:, None]
    d = np.abs(places - coordinates) * shrink
    if (a := cubic_coeff) is None:
        return places, np.maximum(1 - d, 0)
    return places, np.select([d <= 1, d < 2], [((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)])


def _picked(ops: Builder, x: Operand, axis: int, places: HostArray) -> Any:
    """Gather along an axis. Places that only repeat each value need no table, so that the loads are regular."""
    size, places = x.sizes[axis], np.clip(places, 0, x.sizes[axis] - 1).astype(np.int32)
    repeats = len(places) // size
    if not np.array_equal(places, np.arange(size).repeat(repeats)):
        return ops.gather(x, Known(places), axis)
    before, after = x.sizes[:axis], x.sizes[axis + 1 :]
    repeated = ops.expand(ops.unsqueeze(x, [axis + 1]), [*before, size, repeats, *after])
    return ops.reshape(repeated, [*before, len(places), *after])


def _lengths(
    old: Sequence[int], scales: Sequence[float], sizes: Sequence[int], policy: str
) -> tuple[Sequence[int], Sequence[float]]:
    """Return the new length of each axis, and the same before it was rounded."""
    wanted = sizes or scales
    fits = len(wanted) == len(old) and all(0 < each < INT_MAX for each in (*wanted, *old))
    require(fits, "sizes" if sizes else "scales", f"have a positive number for each of the lengths {old}", wanted)
    if not sizes:
        lengths = [int(np.float32(size) * np.float32(scale)) for size, scale in zip(old, scales, strict=True)]
        return lengths, np.multiply(old, scales).tolist()
    if policy == "stretch":
        return sizes, sizes
    scale = (min if policy == "not_larger" else max)(np.divide(sizes, old))
    return [int(size * scale + 0.5) for size in old], [size * scale for size in old]


@operator("Resize")
def _resize(
    ops: Builder,
    x: Floats,
    roi: Sequence[float] = (),
    scales: Sequence[float] = (),
    sizes: Sequence[int] = (),
    *,
    antialias: bool = False,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: _Transform = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: _Rounding = "round_prefer_floor",
    opset: int,
) -> Any:
    transform = coordinate_transformation_mode
    if opset < _FULL_RESIZE_FROM:
        scales, roi, transform = roi, (), "asymmetric"
    chosen = list(range(x.rank)) if axes is None else wrap_axes(axes, x.rank)
    old = [x.sizes[axis] for axis in chosen]
    lengths, spans = _lengths(old, scales, sizes, keep_aspect_ratio_policy)
    require(
        1 <= min(lengths) <= max(lengths) <= _MOST_LENGTH, "scales", f"give lengths of 1 to {_MOST_LENGTH}", lengths
    )
    outside = []
    for at, (axis, size, length, span) in enumerate(zip(chosen, old, lengths, spans, strict=True)):
        coordinates = _coordinates(size, length, span, transform, roi[at :: len(chosen)] or (0, 1))
        if np.array_equal(coordinates, np.arange(size)) or (size == span and transform != "tf_crop_and_resize"):
            continue
        if transform == "tf_crop_and_resize":
            outside.append(along((coordinates < 0) | (coordinates > size - 1), axis, x.rank))
        if mode == "nearest":
            rounding = nearest_mode if opset >= _FULL_RESIZE_FROM else "ceil" if span < size else "floor"
            x = _picked(ops, x, axis, _ROUNDINGS[rounding](coordinates))
            continue
        shrink = min(span / size, 1) if antialias else 1
        places, weights = _taps(coordinates, cubic_coeff_a if mode == "cubic" else None, shrink)
        if exclude_outside:
            weights = weights * ((places >= 0) & (places < size))
        weights = weights / np.maximum(weights.sum(axis=0), 1e-30)
        taps = zip(places, weights, strict=True)
        x = ops.sum([ops.mul(_picked(ops, x, axis, place), along(weight, axis, x.rank)) for place, weight in taps])
    for is_outside in outside:
        x = ops.where(is_outside, Known(extrapolation_value), x)
    return x


@operator("Upsample")
def _upsample(
    ops: Builder, x: Floats, scales: Sequence[float], *, mode: Literal["nearest", "linear", "bilinear"] = "nearest"
) -> Any:
    return _resize(ops, x, scales, mode=mode.removeprefix("bi"), opset=_FULL_RESIZE_FROM - 1)


@operator("GridSample")
def _grid_sample(
    ops: Builder,
    x: Numbers,
    grid: Floats,
    *,
    align_corners: bool = False,
    mode: Literal["linear", "bilinear", "nearest"] = "linear",
    padding_mode: Literal["zeros", "border"] = "zeros",
) -> Any:
    return ops.grid_sample(x, grid, "nearest" if mode == "nearest" else "bilinear", padding_mode, align_corners)


@operator("RoiAlign", only={"coordinate_transformation_mode": "output_half_pixel"})
def _roi_align(
    ops: Builder,
    x: Floats,
    rois: Floats,
    indices: Ints,
    *,
    mode: Literal["avg"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Any:
    """The op's maximum is Unity's, which is never negative. ONNX's can be, so that mode is refused."""
    return ops.roi_align(x, rois, indices, mode, output_height, output_width, sampling_ratio, spatial_scale)


@stage
def resized_like(ops: Builder, x: Numbers, like: Numbers, mode: str) -> Any:
    """Stretch the last two axes of x to the lengths of those of `like`, as PyTorch's `interpolate` does."""
    shape = SymbolicTensorShape([*list(x.shape)[:-2], *list(like.shape)[-2:]])
    if isinstance(ops, TracingOps):
        return Operand(x.data_type, shape)
    return _resize(ops, x, sizes=like.sizes[-2:], axes=[-2, -1], mode=mode, opset=_FULL_RESIZE_FROM)
