"""What `ops.py` times: single ops at image sizes, and chains that post-processing uses."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.nn import functional

H, W = 768, 1024
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def operands(n: int) -> dict[str, Callable[[], np.ndarray]]:
    """By name, for a batch of n."""
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> Callable[[], np.ndarray]:
        return lambda: rng.standard_normal(shape, np.float32)

    def uniform(low: float, high: float, *shape: int) -> Callable[[], np.ndarray]:
        return lambda: low + (high - low) * rng.random(shape, np.float32)

    def ints(high: int, *shape: int) -> Callable[[], np.ndarray]:
        return lambda: rng.integers(0, high, shape, np.int32)

    def rotation() -> np.ndarray:
        turn = torch.tensor([[0.95, -0.2, 0.0], [0.2, 0.95, 0.0]]).expand(n, 2, 3)
        return functional.affine_grid(turn, [n, 3, H, W], align_corners=False).numpy()

    return {
        "image": normal(n, 3, H, W),
        "other": normal(n, 3, H, W),
        "positive": uniform(0.1, 4, n, 3, H, W),
        "pixels": uniform(0, 255, n, H, W, 3),
        "mask": ints(2, n, 3, H, W),
        "depth": uniform(0, 20, n, 1, H, W),
        "ids": ints(200, n, H, W),
        "classes": ints(21, n, H // 4, W // 4),
        "logits": normal(n, 21, H // 4, W // 4),
        "features": normal(n, 64, H // 8, W // 8),
        "tokens": normal(n, 1024, 768),
        "heat": normal(n, H * W // 4),
        "bins": ints(H * W // 4, n, H * W // 4),
        "grid": rotation,
        "table": normal(200),
        "palette": uniform(0, 255, 200, 3),
        "three": uniform(0.5, 2, 3),
        "gamma": uniform(2.2, 2.2, 1),
        "mean": lambda: np.float32(MEAN).reshape(3, 1, 1),
        "std": lambda: np.float32(STD).reshape(3, 1, 1),
        "per_feature": normal(64),
        "per_token": normal(768),
        "matrix": normal(768, 768),
        "rotation": normal(3, 3),
        "filters": normal(64, 64, 3, 3),
        "stem": normal(64, 3, 7, 7),
        "blur": normal(3, 1, 5, 5),
        "spread": normal(64, 64, 2, 2),
        "rays": normal(1, 3, H, W),
    }


@dataclass(frozen=True)
class Row:
    """One op, said three ways. `onnx` is the operator, `constants` its further inputs, `attributes` the rest."""

    family: str
    name: str
    inputs: str
    ours: Callable[..., Any]
    torch: Callable[..., Any]
    onnx: str | None = None
    constants: tuple[Any, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)


def _family(family: str) -> Callable[..., None]:
    def add(
        name: str, inputs: str, ours: Any, peer: Any, onnx: str | None = None, *constants: Any, **more: Any
    ) -> None:
        plain = (lambda ops, *tensors: getattr(ops, name)(*tensors)) if ours is None else ours
        ROWS.append(Row(family, name, inputs, plain, peer, onnx, constants, more))

    return add


ROWS: list[Row] = []
STREAMING = "elementwise", "movement"
"""The families whose speed is also given as a share of the copy bandwidth."""

# fmt: off
row = _family("elementwise")
row("add", "image other", None, torch.add, "Add")
row("mul, broadcast", "image std", lambda o, a, b: o.mul(a, b), torch.mul, "Mul")
row("relu", "image", None, torch.relu, "Relu")
row("sigmoid", "image", None, torch.sigmoid, "Sigmoid")
row("gelu", "image", None, functional.gelu, "Gelu")
row("log", "positive", None, torch.log, "Log")
row("sin", "image", None, torch.sin, "Sin")
row("pow", "positive gamma", None, torch.pow, "Pow")
row("where", "mask image other", None, torch.where, "Where")
row("cast", "ids", lambda o, x: o.cast(x, "float"), lambda x: x.float(), "Cast", to=1)

row = _family("movement")
row("transpose to NCHW", "pixels", lambda o, x: o.transpose(x, [0, 3, 1, 2]),
    lambda x: x.permute(0, 3, 1, 2).contiguous(), "Transpose", perm=[0, 3, 1, 2])
row("transpose H and W", "image", lambda o, x: o.transpose(x, [0, 1, 3, 2]),
    lambda x: x.transpose(2, 3).contiguous(), "Transpose", perm=[0, 1, 3, 2])
row("concat", "image other", lambda o, a, b: o.concat([a, b], 1), lambda a, b: torch.cat([a, b], 1), "Concat", axis=1)
row("slice, mirrored", "image", lambda o, x: o.slice(x, [-1], [-W - 1], [3], [-1]), lambda x: x.flip(3),
    "Slice", [-1], [-W - 1], [3], [-1])
row("pad, reflect", "image", lambda o, x: o.pad(x, [0, 0, 8, 8] * 2, "reflect"),
    lambda x: functional.pad(x, [8] * 4, "reflect"), "Pad", [0, 0, 8, 8] * 2, mode="reflect")
row("space_to_depth", "depth", lambda o, x: o.space_to_depth(x, 2), lambda x: functional.pixel_unshuffle(x, 2),
    "SpaceToDepth", blocksize=2)

row = _family("indexing")
row("gather", "table ids", lambda o, x, i: o.gather(x, i, 0), lambda x, i: x[i], "Gather")
row("one_hot", "classes", lambda o, x: o.one_hot(x, -1, 21, 0, 1), lambda x: functional.one_hot(x, 21),
    "OneHot", 21, [0, 1])
row("scatter_elements, add", "heat bins heat", lambda o, x, i, u: o.scatter_elements(x, i, u, 1, "add"),
    lambda x, i, u: x.scatter_add(1, i, u), "ScatterElements", axis=1, reduction="add")

row = _family("sampling")
row("resize, linear", "image", lambda o, x: o.resize(x, [1, 1, 0.625, 0.625], "linear"),
    lambda x: functional.interpolate(x, scale_factor=0.625, mode="bilinear"),
    "Resize", None, [1, 1, 0.625, 0.625], mode="linear")
row("resize, nearest", "logits", lambda o, x: o.resize(x, [1, 1, 2, 2], "nearest", "floor", "asymmetric"),
    lambda x: functional.interpolate(x, scale_factor=2), "Resize", None, [1.0, 1, 2, 2],
    nearest_mode="floor", coordinate_transformation_mode="asymmetric")
row("grid_sample", "image grid", None, lambda x, g: functional.grid_sample(x, g, align_corners=False), "GridSample")

row = _family("pooling")
row("max_pool 3x3, padded", "image", lambda o, x: o.max_pool(x, [3, 3], [1, 1], [1] * 4),
    lambda x: functional.max_pool2d(x, 3, 1, 1), "MaxPool", kernel_shape=[3, 3], pads=[1] * 4)
row("max_pool 2x2, stride 2", "features", lambda o, x: o.max_pool(x, [2, 2], [2, 2], [0] * 4),
    lambda x: functional.max_pool2d(x, 2), "MaxPool", kernel_shape=[2, 2], strides=[2, 2])
row("average_pool 5x5, padded", "image", lambda o, x: o.average_pool(x, [5, 5], [1, 1], [2] * 4),
    lambda x: functional.avg_pool2d(x, 5, 1, 2, count_include_pad=False),
    "AveragePool", kernel_shape=[5, 5], pads=[2] * 4)
row("global_average_pool", "features", None, lambda x: x.mean((2, 3), keepdim=True), "GlobalAveragePool")

row = _family("reduction")
row("reduce_sum, all", "positive", lambda o, x: o.reduce_sum(x, None, False), torch.sum, "ReduceSum", keepdims=0)
row("reduce_max, channels", "logits", lambda o, x: o.reduce_max(x, [1], True), lambda x: x.amax(1, keepdim=True),
    "ReduceMax", [1])
row("reduce_mean, rows", "image", lambda o, x: o.reduce_mean(x, [3], True), lambda x: x.mean(3, keepdim=True),
    "ReduceMean", [3])
row("cum_sum", "positive", lambda o, x: o.cum_sum(x, 3), lambda x: x.cumsum(3), "CumSum", 3)

row = _family("selection")
row("arg_max, channels", "logits", lambda o, x: o.arg_max(x, 1, True), lambda x: x.argmax(1, keepdim=True),
    "ArgMax", axis=1)
row("top_k, 100", "heat", lambda o, x: o.top_k(x, 100, 1, True, True), lambda x: x.topk(100), "TopK", [100])
row("non_zero", "mask", None, lambda x: x.nonzero().T, "NonZero")

row = _family("normalization")
row("softmax, channels", "logits", lambda o, x: o.softmax(x, 1), lambda x: x.softmax(1), "Softmax", axis=1)
row("softmax, last axis", "tokens", lambda o, x: o.softmax(x), lambda x: x.softmax(-1), "Softmax")
row("instance_normalization", "image three three", lambda o, x, s, b: o.instance_normalization(x, s, b, 1e-5),
    lambda x, s, b: functional.instance_norm(x, weight=s, bias=b), "InstanceNormalization")
row("layer_normalization", "tokens per_token per_token", lambda o, x, s, b: o.layer_normalization(x, s, b, 1e-5),
    lambda x, s, b: functional.layer_norm(x, [768], s, b), "LayerNormalization")
row("lrn", "features", lambda o, x: o.lrn(x, 1e-4, 0.75, 1, 5), lambda x: functional.local_response_norm(x, 5),
    "LRN", size=5)

row = _family("product")
row("mat_mul", "tokens matrix", None, torch.matmul, "MatMul")
row("mat_mul, points", "pixels rotation", lambda o, a, b: o.mat_mul(a, b), torch.matmul, "MatMul")

row = _family("convolution")
row("conv 3x3, 64 to 64", "features filters per_feature",
    lambda o, x, k, b: o.conv(x, k, b, 1, [1, 1], [1] * 4, [1, 1], "none"),
    lambda x, k, b: functional.conv2d(x, k, b, padding=1), "Conv", pads=[1] * 4)
row("conv 7x7, stride 2", "image stem", lambda o, x, k: o.conv(x, k, None, 1, [2, 2], [3] * 4, [1, 1], "none"),
    lambda x, k: functional.conv2d(x, k, None, 2, 3), "Conv", pads=[3] * 4, strides=[2, 2])
row("conv 5x5, depthwise", "image blur", lambda o, x, k: o.conv(x, k, None, 3, [1, 1], [2] * 4, [1, 1], "none"),
    lambda x, k: functional.conv2d(x, k, padding=2, groups=3), "Conv", pads=[2] * 4, group=3)
row("conv_transpose 2x2", "features spread",
    lambda o, x, k: o.conv_transpose(x, k, None, [2, 2], [0] * 4, [0, 0], "none"),
    lambda x, k: functional.conv_transpose2d(x, k, stride=2), "ConvTranspose", strides=[2, 2])

row = _family("random")
row("random_normal", "image", lambda o, x: o.random_normal(x.shape, 0, 1, 1.0), torch.randn_like, "RandomNormalLike")
# fmt: on

NEEDS_LONG = {"one_hot", "scatter_elements, add"}
"""Where PyTorch takes only int64. It is given that, converted before the clock starts."""


def _number(ops: Any, value: float) -> Any:
    return ops.constant_of_shape([], value)


def feed(ops: Any, pixels: Any, mean: Any, std: Any) -> Any:
    small = ops.resize(ops.transpose(pixels, [0, 3, 1, 2]), [1, 1, 0.5, 0.5], "linear")
    return ops.div(ops.sub(ops.div(small, 255.0), mean), std)


def feed_torch(pixels: Any, mean: Any, std: Any) -> Any:
    small = functional.interpolate(pixels.permute(0, 3, 1, 2), scale_factor=0.5, mode="bilinear")
    return ((small / 255 - mean) / std).contiguous()


def jitter(ops: Any, positive: Any, std: Any) -> Any:
    bright = ops.mul(positive, 0.3)
    grey = ops.reduce_sum(ops.mul(bright, std), [1], True)
    return ops.sqrt(ops.clip(ops.add(ops.mul(ops.sub(bright, grey), 1.2), grey), 0.01, 1))


def jitter_torch(positive: Any, std: Any) -> Any:
    bright = positive * 0.3
    grey = (bright * std).sum(1, keepdim=True)
    return ((bright - grey) * 1.2 + grey).clamp(0.01, 1).sqrt()


def disparity(ops: Any, depth: Any) -> Any:
    inverse = ops.div(ops.sub(ops.reciprocal(ops.clip(depth, 0.5, 15)), 1 / 15), 2 - 1 / 15)
    return ops.where(ops.greater(depth, _number(ops, 0.1)), inverse, _number(ops, 0.0))


def disparity_torch(depth: Any) -> Any:
    return torch.where(depth > 0.1, (depth.clamp(0.5, 15).reciprocal() - 1 / 15) / (2 - 1 / 15), 0)


def points(ops: Any, depth: Any, rays: Any, mean: Any) -> Any:
    world = ops.add(ops.mul(depth, rays), mean)
    return ops.transpose(ops.where(ops.less(depth, _number(ops, 15.0)), world, _number(ops, 0.0)), [0, 2, 3, 1])


def points_torch(depth: Any, rays: Any, mean: Any) -> Any:
    return torch.where(depth < 15, depth * rays + mean, 0).permute(0, 2, 3, 1).contiguous()


def overlay(ops: Any, pixels: Any, ids: Any, palette: Any) -> Any:
    blend = ops.add(ops.mul(pixels, 0.6), ops.mul(ops.gather(palette, ids, 0), 0.4))
    return ops.where(ops.unsqueeze(ids, [3]), blend, pixels)


def overlay_torch(pixels: Any, ids: Any, palette: Any) -> Any:
    return torch.where(ids[..., None] != 0, pixels * 0.6 + palette[ids] * 0.4, pixels)


CHAINS = [
    Row("chain", "resize and normalise", "pixels mean std", feed, feed_torch),
    Row("chain", "colour jitter", "positive std", jitter, jitter_torch),
    Row("chain", "depth to disparity", "depth", disparity, disparity_torch),
    Row("chain", "depth to points", "depth rays mean", points, points_torch),
    Row("chain", "mask overlay", "pixels ids palette", overlay, overlay_torch),
]
