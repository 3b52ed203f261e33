"""Random arguments for every op, and comparing a result with the op's NumPy reference."""

import math
import os
import warnings
import zlib
from typing import get_args

import numpy as np

from gtpipe._arguments import coerce
from gtpipe.sentis import TensorFloat, TensorInt, enums
from gtpipe.sentis.ops import OPS
from gtpipe.sentis.ops.declaration import replace_operands

# Each new example costs a compilation, so a run takes few. Set this higher to search for longer.
ROUNDS = int(os.environ.get("GTPIPE_TEST_ROUNDS", "1"))

HARD_FLOATS = [math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 1e-30, -1e-30, 1e20, -3e38, 88.5, -100.0]
HARD_INTS = [-(2**31), 2**31 - 1, 0, -1, 1, 2**24 + 1]
# Unity leaves NaN unspecified in these.
WITHOUT_NAN = {"min", "max", "max_pool"}


class Draw:
    """One example's choices. Its `kind` is one of these, and decides its shapes."""

    KINDS = "small", "least", "deep", "empty", "large"

    def __init__(self, name, number):
        self.rng = np.random.default_rng([zlib.crc32(name.encode()), number])
        self.name, self.kind = name, self.KINDS[number % len(self.KINDS)]
        self.dtype = (np.float32, np.int32)[number % 2]

    def int(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def ints(self, count, low, high):
        return [self.int(low, high) for _ in range(count)]

    def pick(self, choices):
        return list(choices)[self.int(0, len(choices) - 1)]

    def flag(self):
        return self.pick([False, True])

    def number(self):
        return self.pick([0.25, 1.0, 1.5, 3.0, -0.5])

    def shape(self, least=0, most=8, empty=True):
        rank = {"least": least, "deep": most}.get(self.kind, self.int(max(least, 1), max(min(most, 4), least)))
        if self.kind == "large":
            rank = min(max(rank, 2), most)
            return [*self.ints(rank - 2, 1, 3), self.pick([128, 131]), self.pick([144, 150])][-rank:]
        shape = self.ints(rank, 1, 3 if self.kind == "deep" else 5)
        if self.kind == "empty" and empty:
            shape[self.int(0, rank - 1)] = 0
        return shape

    def image(self, spatial=None):
        """(N, C, ...) with pixels."""
        spatial = spatial or {"least": 1, "deep": 3}.get(self.kind, 2)
        if self.kind == "large":
            return [1, 2, *[2] * (spatial - 2), 70, 132][: spatial + 2]
        return [self.int(1, 2) * (self.kind != "empty"), self.int(1, 3), *self.ints(spatial, 1, 6)]

    def axis(self, shape):
        return self.int(-len(shape), len(shape) - 1)

    def axes(self, shape):
        chosen = self.rng.permutation(len(shape))[: self.int(0, len(shape))].tolist()
        return [axis - len(shape) * self.flag() for axis in chosen]

    def narrowed(self, shape):
        """A shape that broadcasts to `shape`."""
        return [self.pick([1, size, size]) for size in shape][self.int(0, len(shape)) // 2 :]

    def values(self, shape, dtype=None, hard=True):
        """With `hard`, a fifth of them are extremes."""
        if (dtype or self.dtype) == np.int32:
            plain, extremes = self.rng.integers(-9, 10, shape), HARD_INTS
        else:
            plain, extremes = self.rng.normal(0, 2, shape), HARD_FLOATS + [math.nan] * (self.name not in WITHOUT_NAN)
        chosen = np.where(self.rng.random(shape) < 0.2 * hard, self.rng.choice(extremes, shape), plain)
        return chosen.astype(dtype or self.dtype)

    def floats(self, shape, hard=True):
        return self.values(shape, np.float32, hard)

    def terms(self, shape, dtype=np.float32):
        """Values whose sums do not depend much on their order: ordinary ones, and perhaps one that is not finite."""
        values = self.values(shape, dtype, hard=dtype == np.int32)
        if dtype == np.float32 and values.size and self.flag():
            values.flat[self.int(0, values.size - 1)] = self.pick([math.nan, math.inf, -math.inf])
        return values

    def indices(self, shape, size):
        """Some count from the end, and some are out of range."""
        within = self.rng.integers(-size - 1, size + 1, shape)
        return np.where(self.rng.random(shape) < 0.05, self.rng.choice(HARD_INTS, shape), within).astype(np.int32)

    def operand(self, shape, parameter="x"):
        """Values of a type that the parameter takes."""
        types = [each.dtype for each in OPS[self.name].tensor_parameters[parameter].data_types]
        return self.values(shape, self.dtype if self.dtype in types else types[0].type)


def _elementwise(d):
    op, shape, arguments = OPS[d.name], d.shape(), []
    for name, parameter in op.signature.parameters.items():
        if name not in op.tensor_parameters:
            arguments.append(d.flag() if parameter.annotation is bool else d.number())
        else:
            arguments.append(d.operand(d.narrowed(shape) if arguments else shape, name))
    for at, parameter in enumerate(op.signature.parameters.values()):
        if float in get_args(parameter.annotation) and d.dtype == np.float32 and d.int(0, 3) == 0:
            arguments[at] = d.pick([0.0, 3.0, math.inf])
            break
    return arguments


def _listed(d):
    shape = d.shape()
    return [[d.operand(d.narrowed(shape), "tensors") for _ in range(d.int(1, 3))]]


def _on_axis(d, *more, least=1):
    shape = d.shape(least)
    return [d.operand(shape), d.axis(shape), *more]


def _reduction(d):
    shape = d.shape()
    x, axes = d.terms(shape, d.operand([]).dtype), d.pick([None, d.axes(shape), d.axes(shape)])
    if d.name in ("reduce_log_sum", "reduce_prod") and x.dtype == np.float32:
        x = np.asarray(1 + x / 100)
    return [x, axes, d.flag() or 0 in shape]


def _summing_on_axis(d, *more):
    shape = d.shape(1)
    return [d.terms(shape, d.operand([]).dtype), d.axis(shape), *more]


def _top_k(d):
    x, axis = _on_axis(d)
    return [x, d.int(0, x.shape[axis]), axis, d.flag(), d.flag()]


def _slice(d):
    shape = d.shape(1)
    axes = d.axes(shape)
    bounds = ([d.pick([-999, 999, *d.ints(3, -shape[axis], shape[axis])]) for axis in axes] for _ in range(2))
    starts, ends = bounds if d.kind != "large" else ([1] * len(axes), [999] * len(axes))
    return [
        d.operand(shape),
        starts,
        ends,
        axes,
        [d.pick([1, 2, -1, -3][: 2 if d.kind == "large" else 4]) for _ in axes],
    ]


def _split(d):
    x, axis = _on_axis(d)
    return [x, axis, *sorted(d.ints(2, 0, x.shape[axis]))]


def _set(d):
    shape = d.shape(1)
    axis = d.axis(shape)
    start, end = d.ints(2, -shape[axis] - 1, shape[axis] + 1)
    piece = list(shape)
    piece[axis] = len(range(shape[axis])[start:end])
    return [d.values(shape), d.values(d.narrowed(piece)), axis, start, end]


def _concat(d):
    shape = d.shape(1)
    axis = -1 if d.kind == "large" else d.axis(shape)
    tensors = [d.values(shape)]
    for _ in range(d.int(0, 2)):
        shape[axis] = d.int(0, shape[axis] + 1)
        tensors.append(d.values(shape))
    return [tensors, axis]


def _pad(d):
    shape = d.shape()
    mode = d.pick(enums.PadMode) if 0 not in shape else "constant"
    most = 1 if d.kind == "deep" else 6
    pad = [d.int(-(size // 2), most) if size < 99 else d.int(1, 9) for size in shape * 2]
    return [d.floats(shape), pad, mode, d.number()]


def _transpose(d):
    shape = d.shape()
    return [d.values(shape), None if d.kind == "large" or d.flag() else d.rng.permutation(len(shape)).tolist()]


def _reshape(d):
    shape = d.shape()
    return [d.values(shape), d.pick([d.rng.permutation(shape).tolist(), [math.prod(shape)], shape[::-1]])]


def _squeeze(d):
    shape = d.shape()
    return [d.values(shape), [axis for axis in d.axes(shape) if shape[axis] == 1]]


def _unsqueeze(d):
    shape = d.shape(most=6)
    return [d.values(shape), d.pick([[d.axis([*shape, 1])], [-1, 0]])]


def _blocks(d, spreads):
    (n, c, h, w), size = d.image(2), d.int(1 + (d.kind == "large"), 3)
    if spreads:
        return [d.floats([n, c * size * size, h, w]), size, d.pick(enums.DepthToSpaceMode)]
    return [d.floats([n, c, h * size, w * size]), size]


def _gather(d):
    shape = d.shape(1, 7, empty=False)
    axis = d.axis(shape)
    return [d.values(shape), d.indices(d.ints(d.int(0, 2), d.kind != "empty", 4), shape[axis]), axis]


def _elements(d):
    shape = d.shape(1, empty=False)
    axis = d.axis(shape)
    within = [d.int(max(size - 2, d.kind != "empty"), size) for size in shape]
    within[axis] += d.int(0, 2)
    return [d.values(shape), d.indices(within, shape[axis]), axis]


def _gather_nd(d):
    shape = d.shape(1, 7, empty=False)
    batch = d.int(0, len(shape) - 1)
    rows = [*shape[:batch], d.int(d.kind != "empty", 3), d.int(1, len(shape) - batch)]
    return [d.values(shape), d.indices(rows, max(shape)), batch]


def _scatter_elements(d):
    x, indices, axis = _elements(d)
    x, updates = (d.terms(shape, d.dtype) for shape in (x.shape, indices.shape))
    return [x, indices, updates, axis, d.pick(enums.ScatterReductionMode)]


def _scatter_nd(d):
    shape = d.shape(1, 7, empty=False)
    rows, depth = d.ints(d.int(0, 2), d.kind != "empty", 5), d.int(1, len(shape))
    x, updates = d.terms(shape, d.dtype), d.terms(rows + shape[depth:], d.dtype)
    return [x, d.indices([*rows, depth], min(shape[:depth])), updates, d.pick(enums.ScatterReductionMode)]


def _one_hot(d):
    shape, depth = d.shape(most=7), d.int(0, 5)
    return [d.indices(shape, depth), d.axis([*shape, 1]), depth, d.pick(HARD_INTS), 7]


def _window(d, shape, gaps=None):
    """A window that fits, its stride and its padding."""
    count = len(shape) - 2
    pad = d.ints(2 * count, d.kind == "large", 2)
    rooms = [size + sum(pad[at::count]) for at, size in enumerate(shape[2:])]
    mosts = [min((room - 1) // gap + 1, 5) for room, gap in zip(rooms, gaps or [1] * count, strict=True)]
    return (
        [d.int(1 + 2 * (d.kind == "large"), most) for most in mosts],
        d.ints(count, 1, 1 if d.kind == "large" else 3),
        pad,
    )


def _pool(d):
    shape = d.image()
    return [d.floats(shape) if d.name == "max_pool" else d.terms(shape), *_window(d, shape)]


def _conv(d):
    shape, groups, filters = d.image(), d.int(1, 2), d.pick([1, 1, 3, 7])
    gaps, depth = d.ints(len(shape) - 2, 1, 2), d.pick([1, shape[1]])
    window, stride, pad = _window(d, shape, gaps)
    shape[1] = depth * groups
    k, b = d.floats([groups * filters, depth, *window], False), d.pick([None, d.floats([groups * filters], False)])
    return [d.terms(shape), k, b, groups, stride, pad, gaps, d.pick(enums.FusableActivation)]


def _conv_transpose(d):
    shape, filters = d.image(), d.int(1, 4)
    count = len(shape) - 2
    window, stride, extra = d.ints(count, 1, 4), d.ints(count, 1, 3), d.ints(count, 0, 1)
    pad = [d.int(0, (size - 1) // 2) for size in window * 2]
    k, b = d.floats([shape[1], filters, *window], False), d.pick([None, d.floats([filters], False)])
    return [d.terms(shape), k, b, stride, pad, extra, d.pick(enums.FusableActivation)]


def _mat_mul(d):
    *batch, rows, inner = d.shape(2)
    x, y = [*d.narrowed(batch), rows, inner], [*d.narrowed(batch), inner, d.pick([1, 3, 70])]
    return [d.terms(d.pick([x, x, [inner]])), d.terms(d.pick([y, y, [inner]]))]


def _mat_mul_2d(d):
    (rows, inner), flips = d.shape(2, 2), (d.flag(), d.flag())
    shapes = [rows, inner], [inner, d.pick([1, 3, 70])]
    return [*(d.terms(shape[:: -1 if flip else 1]) for shape, flip in zip(shapes, flips, strict=True)), *flips]


def _dense(d):
    shape, columns = d.shape(1), d.pick([1, 3, 70])
    return [d.terms(shape), d.terms([shape[-1], columns]), d.terms([columns]), d.pick(enums.FusableActivation)]


def _with_vectors(d, least, axis, *more):
    shape = d.shape(least)
    return [d.terms(shape), *(d.floats([shape[axis]], False) for _ in range(2)), *more]


def _resize(d):
    shape = d.shape(1, 5, empty=False)
    scale = [
        d.pick([1, 2, 1.5, 3, 0.6 if size > 1 else 1][: 5 if at < 2 else 1]) for at, size in enumerate(shape[::-1])
    ]
    modes = d.pick(["nearest", "linear"]), d.pick(enums.NearestMode), d.pick(enums.CoordTransformMode)
    return [d.floats(shape, False), scale[::-1], *modes]


def _grid_sample(d):
    shape = d.image()
    points = [shape[0], *([40, 32] if d.kind == "large" else d.ints(len(shape) - 2, 1, 4)), len(shape) - 2]
    mode = d.pick(enums.GridSampleMode) if d.dtype == np.float32 else "nearest"
    return [d.terms(shape, d.dtype), d.floats(points) / 3, mode, d.pick(enums.GridPaddingMode), d.flag()]


def _roi_align(d):
    shape, count = [2, *d.image(2)[1:]], 3 * (d.kind != "empty")
    rois = d.rng.uniform(-3, 12, (count, 4)).astype(np.float32)
    cells = [4, 17] if d.kind == "large" else d.ints(2, 1, 3)
    mode = d.pick(enums.RoiPoolingMode)
    return [d.floats(shape, False), rois, d.indices([count], 2), mode, *cells, d.int(0, 2), d.pick([1.0, 0.5])]


def _nms(d):
    count = {"empty": 0, "least": 1, "large": 300}.get(d.kind, 40)
    boxes = d.rng.integers(0, 20, (count, 4)).astype(np.float32)
    return [boxes, d.floats([count]), d.pick([0.0, 0.3, 0.7]), d.pick([None, -1.0])]


def _seed(d):
    return d.pick([d.number(), np.array(d.pick(HARD_INTS), np.int32)])


def _whole_or_not(d, *numbers):
    return [int(number) if d.dtype == np.int32 else number / 4 for number in numbers]


EXAMPLES = {
    **{name: _elementwise for name, op in OPS.items() if op.elementwise},
    **dict.fromkeys(["sum", "mean", "min", "max"], _listed),
    **{name: _reduction for name in OPS if name.startswith("reduce_")},
    **dict.fromkeys(["softmax", "log_softmax"], _summing_on_axis),
    **dict.fromkeys(["max_pool", "average_pool"], _pool),
    **dict.fromkeys(["global_max_pool", "global_average_pool"], lambda d: [d.terms(d.image())]),
    **dict.fromkeys(["arg_max", "arg_min"], lambda d: _on_axis(d, d.flag() or d.kind == "empty", d.flag())),
    **dict.fromkeys(["tril", "triu"], lambda d: [d.values(d.shape(2)), d.pick([-1, 0, 2, -(2**40)])]),
    **dict.fromkeys(["random_uniform", "random_normal"], lambda d: [d.shape(), d.number(), d.number(), _seed(d)]),
    "bernoulli": lambda d: [d.floats(d.shape()), d.pick(enums.DataType), _seed(d)],
    "cast": lambda d: [d.values(d.shape()), d.pick(enums.DataType)],
    "concat": _concat,
    "constant_of_shape": lambda d: [d.shape(), *_whole_or_not(d, 7)],
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "cum_sum": lambda d: _summing_on_axis(d, d.flag(), d.flag()),
    "dense": _dense,
    "depth_to_space": lambda d: _blocks(d, spreads=True),
    "expand": lambda d: [d.values(d.narrowed(shape := d.shape())), d.narrowed(shape)],
    "gather": _gather,
    "gather_elements": _elements,
    "gather_nd": _gather_nd,
    "grid_sample": _grid_sample,
    "hardmax": _on_axis,
    "id_stats": lambda d: [d.values(d.shape(2, 2), np.int32), d.values([d.int(0, 9)], np.int32)],
    "instance_normalization": lambda d: _with_vectors(d, 3, 1, 1e-3),
    "layer_normalization": lambda d: _with_vectors(d, 1, -1, 1e-3),
    "lrn": lambda d: [d.terms(d.shape(2)), 0.5, d.pick([0.75, 0.6]), 1.0, d.pick([1, 2, 5, 12])],
    "mat_mul": _mat_mul,
    "mat_mul_2d": _mat_mul_2d,
    "nms": _nms,
    "non_zero": lambda d: [d.values(d.shape(1))],
    "one_hot": _one_hot,
    "pad": _pad,
    "random_uniform_like": lambda d: [d.floats(d.shape()), d.number(), d.number(), _seed(d)],
    "range": lambda d: _whole_or_not(d, *d.ints(2, -40, 40), d.pick([1, 3, -2])),
    "reshape": _reshape,
    "resize": _resize,
    "roi_align": _roi_align,
    "scale_bias": lambda d: _with_vectors(d, 2, 1),
    "scatter_elements": _scatter_elements,
    "scatter_nd": _scatter_nd,
    "set": _set,
    "slice": _slice,
    "space_to_depth": lambda d: _blocks(d, spreads=False),
    "split": _split,
    "squeeze": _squeeze,
    "tile": lambda d: [d.values(d.shape()), d.ints(d.int(0, 3), d.kind != "empty", 2)],
    "top_k": _top_k,
    "transpose": _transpose,
    "unsqueeze": _unsqueeze,
}


def examples(name, kinds=Draw.KINDS):
    """Lists of arguments, with arrays for tensors."""
    draws = (Draw(name, number) for number in range(ROUNDS * len(Draw.KINDS)))
    return [EXAMPLES[name](draw) for draw in draws if draw.kind in kinds]


def tensor(array):
    return (TensorFloat if array.dtype.kind == "f" else TensorInt).from_numpy(array)


def with_arrays_as(convert, arguments):
    return [replace_operands(value, convert, np.ndarray) for value in arguments]


def listed(result):
    return result if isinstance(result, list) else [result]


def reference(name, arguments):
    """The op's results in NumPy, as float32 or int32."""
    op = OPS[name]
    named = op.bind(arguments, {})
    for key in named.keys() - op.tensor_parameters.keys():
        named[key] = coerce(key, named[key], op.signature.parameters[key].annotation)
    with warnings.catch_warnings(action="ignore"):
        results = map(np.asarray, listed(op.reference(*named.values())))
        return [each.astype(np.float32 if each.dtype.kind == "f" else np.int32) for each in results]


def assert_matches(result, expected, exact=False, context=""):
    """Floats may differ by rounding, in proportion to a typical value where terms cancel."""
    if exact or expected.dtype == np.int32:
        np.testing.assert_array_equal(result, expected, context, strict=True)
    else:
        ordinary = np.abs(expected[np.abs(expected) < 1e4])
        atol = 1e-5 * (1 + ordinary.mean()) if ordinary.size else 0
        np.testing.assert_allclose(result, expected, 2e-5, atol, err_msg=context, strict=True)


def check(ops, name, *arguments):
    """Hold one call to the reference."""
    results = listed(getattr(ops, name)(*with_arrays_as(tensor, arguments)))
    context = f"{name}{with_arrays_as(tensor, arguments)}"
    for result, expected in zip(results, reference(name, arguments), strict=True):
        assert_matches(result.numpy(), expected, OPS[name].moves_only, context)
