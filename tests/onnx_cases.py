"""ONNX's own single-node test cases, and how each is said in Sentis's ops."""

import functools
import pickle
import warnings
from collections import namedtuple
from importlib import metadata
from pathlib import Path

import numpy as np
from filelock import FileLock

from gtpipe.sentis import TensorFloat, TensorInt, TensorShape

Case = namedtuple("Case", "name operator attributes inputs outputs rtol atol")
"""An omitted input is None."""

FLOAT_MAX = float(np.finfo(np.float32).max)
CACHE = Path(__file__).resolve().parents[1] / ".pytest_cache" / f"onnx-{metadata.version('onnx')}-cases.pickle"


def _collect():
    """The single-node cases whose every input and output is a float32, int32, int64 or bool tensor."""
    import onnx
    from onnx.backend.test.case.node import collect_testcases

    types = onnx.TensorProto.FLOAT, onnx.TensorProto.INT32, onnx.TensorProto.INT64, onnx.TensorProto.BOOL

    def plain(value):
        if isinstance(value, onnx.TensorProto):
            return onnx.numpy_helper.to_array(value)
        return value.decode() if isinstance(value, bytes) else value

    with warnings.catch_warnings(action="ignore"):
        everything = collect_testcases(None)
    for case in everything:
        graph = case.model.graph
        if len(graph.node) == 1 and all(io.type.tensor_type.elem_type in types for io in (*graph.input, *graph.output)):
            node = graph.node[0]
            inputs, outputs = ([np.asarray(plain(value)) for value in values] for values in case.data_sets[0])
            by_name = dict(zip((entry.name for entry in graph.input), inputs, strict=True))
            attributes = {entry.name: plain(onnx.helper.get_attribute_value(entry)) for entry in node.attribute}
            if not any(isinstance(value, onnx.GraphProto) for value in attributes.values()):
                yield (
                    case.name,
                    node.op_type,
                    attributes,
                    [*map(by_name.get, node.input)],
                    outputs,
                    case.rtol,
                    case.atol,
                )


@functools.cache
def usable_cases():
    """The cases that Sentis's signatures can express. Collecting takes seconds, so one process does it for all."""
    CACHE.parent.mkdir(exist_ok=True)
    with FileLock(CACHE.with_suffix(".lock")):
        if not CACHE.exists():
            CACHE.with_suffix(".tmp").write_bytes(pickle.dumps(list(_collect())))
            CACHE.with_suffix(".tmp").replace(CACHE)
    cases = (Case(*fields) for fields in pickle.loads(CACHE.read_bytes()))
    return [case for case in cases if case.operator in CALLS and _is_expressible(case)]


def _is_expressible(case):
    """Whether the case needs only what Unity's signature has. Nothing here depends on a result."""
    get, inputs = case.attributes.get, [*case.inputs, None, None, None]
    x = inputs[0]
    plain_window = get("auto_pad", "NOTSET") == "NOTSET"
    undilated = set(get("dilations", [1])) == {1}
    match case.operator:
        case "AveragePool" | "MaxPool":
            extras = get("ceil_mode") or get("count_include_pad") or len(case.outputs) > 1
            return plain_window and undilated and not extras
        case "Conv":
            return plain_window
        case "ConvTranspose":
            return plain_window and undilated and get("group", 1) == 1 and not get("output_shape")
        case "Gemm":
            w, c = inputs[1:3]
            is_dense = c is None or (
                not get("transA") and not get("transB") and c.shape in (w.shape[1:], (1, w.shape[-1]))
            )
            return x.ndim == w.ndim == 2 and get("alpha", 1) == get("beta", 1) == 1 and is_dense
        case "Resize":
            transform = get("coordinate_transformation_mode") not in ("tf_crop_and_resize", "half_pixel_symmetric")
            return (
                transform and get("mode") != "cubic" and not get("antialias") and not get("axes") and inputs[3] is None
            )
        case "LayerNormalization":
            return get("axis", -1) % x.ndim == x.ndim - 1
        case "Pad":
            return x.dtype == np.float32 and inputs[3] is None and get("mode") != "wrap"
        case "Pow" | "TopK":
            return x.dtype == np.float32
        case "OneHot":
            return np.float32 not in (x.dtype, inputs[2].dtype)
        case "ScatterElements" | "ScatterND":
            return get("reduction", "none") in ("none", "add", "mul")
        case "Sum" | "Mean" | "Min" | "Max":
            return len(case.inputs) > 1
        case "Gelu":
            return get("approximate") != "tanh"
        case "Mod":
            return get("fmod") or x.dtype != np.float32
        case "RoiAlign":
            return get("coordinate_transformation_mode") == "output_half_pixel"
        case "SpaceToDepth":
            return get("mode") != "CRD"
        case "Identity":
            return not case.name.endswith("_expanded")
        case operator if operator.startswith("Reduce"):
            if axes := plain(inputs[1]):
                return all(x.shape[axis] for axis in axes)
            return x.size > 0 and not get("noop_with_empty_axes")
    return True


def tensor(array):
    if array is not None:
        return (TensorFloat if array.dtype == np.float32 else TensorInt).from_numpy(array)


def plain(array, default=None):
    return default if array is None else array.tolist()


def _direct(name, **defaults):
    """An op that takes the node's inputs, and then these attributes in order."""

    def call(ops, *inputs, **attributes):
        assert attributes.keys() <= defaults.keys()
        given = ((type(default)(attributes.get(key, default))) for key, default in defaults.items())
        return getattr(ops, name)(*map(tensor, inputs), *given)

    return call


def _over_list(name):
    return lambda ops, *inputs: getattr(ops, name)([tensor(array) for array in inputs])


def _reduce(name):
    def call(ops, x, axes_input=None, axes=None, keepdims=1, noop_with_empty_axes=0):
        return getattr(ops, name)(tensor(x), plain(axes_input, axes), bool(keepdims))

    return call


def _window(x, strides=None, pads=None, **_):
    return strides or [1] * (x.ndim - 2), pads or [0] * 2 * (x.ndim - 2)


def _pool(name):
    return lambda ops, x, kernel_shape, **rest: getattr(ops, name)(tensor(x), kernel_shape, *_window(x, **rest))


def _conv(ops, x, w, b=None, group=1, dilations=None, **rest):
    dilations = dilations or [1] * (x.ndim - 2)
    return ops.conv(tensor(x), tensor(w), tensor(b), group, *_window(x, **rest), dilations, "none")


def _conv_transpose(ops, x, w, b=None, output_padding=None, **rest):
    adjustment = output_padding or [0] * (x.ndim - 2)
    return ops.conv_transpose(tensor(x), tensor(w), tensor(b), *_window(x, **rest), adjustment, "none")


def _gemm(ops, a, b, c=None, transA=0, transB=0, alpha=1, beta=1):
    if c is None:
        return ops.mat_mul_2d(tensor(a), tensor(b), bool(transA), bool(transB))
    return ops.dense(tensor(a), tensor(b), tensor(c.ravel()), "none")


def _resize(ops, x, roi, scales, mode="nearest", nearest_mode="round_prefer_floor", **rest):
    transform = rest.get("coordinate_transformation_mode", "half_pixel")
    return ops.resize(tensor(x), plain(scales), mode, nearest_mode, transform)


def _roi_align(ops, *inputs, output_height, output_width, sampling_ratio=0, spatial_scale=1.0, mode="avg", **_):
    return ops.roi_align(*map(tensor, inputs), mode, output_height, output_width, sampling_ratio, spatial_scale)


def _split(ops, x, split=None, *, axis=0, num_outputs):
    size = x.shape[axis]
    ends = np.cumsum([-(-size // num_outputs)] * num_outputs if split is None else split).clip(max=size).tolist()
    return [ops.split(tensor(x), axis, start, end) for start, end in zip([0, *ends], ends, strict=False)]


def _one_hot(ops, indices, depth, values, axis=-1):
    return ops.one_hot(tensor(indices), axis, int(depth.item()), *plain(values))


_UNARY_AND_BINARY = """Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Div Equal Erf Exp Floor Greater Less
    Log Mul Neg Pow Reciprocal Relu Round Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Tan Tanh Where Xor"""
_REDUCTIONS = "L1 L2 Log_Sum Log_Sum_Exp Max Mean Min Prod Sum Sum_Square"
_DEPTH_MODES = {"DCR": "depth_column_row", "CRD": "column_row_depth"}

# Each takes the Ops, the node's inputs as arrays, and its attributes. The defaults are ONNX's.
# fmt: off
CALLS = {
    **{name: _direct(name.lower()) for name in _UNARY_AND_BINARY.split()},
    **{name: _direct(f"{name.lower()}_") for name in ("And", "Or", "Not")},
    **{name: _over_list(name.lower()) for name in ("Sum", "Mean", "Min", "Max")},
    **{f"Reduce{name.replace('_', '')}": _reduce(f"reduce_{name.lower()}") for name in _REDUCTIONS.split()},
    "ArgMax": _direct("arg_max", axis=0, keepdims=True, select_last_index=False),
    "ArgMin": _direct("arg_min", axis=0, keepdims=True, select_last_index=False),
    "AveragePool": _pool("average_pool"),
    "Celu": _direct("celu", alpha=1.0),
    "Clip": lambda ops, x, low=None, high=None: ops.clip(tensor(x), plain(low, -FLOAT_MAX), plain(high, FLOAT_MAX)),
    "Concat": lambda ops, *inputs, axis: ops.concat([tensor(array) for array in inputs], axis),
    "ConstantOfShape": lambda ops, shape, value: ops.constant_of_shape(TensorShape(shape), value.item()),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "CumSum": lambda ops, x, axis, reverse=0, exclusive=0:
        ops.cum_sum(tensor(x), axis.item(), bool(reverse), bool(exclusive)),
    "DepthToSpace": lambda ops, x, blocksize, mode="DCR": ops.depth_to_space(tensor(x), blocksize, _DEPTH_MODES[mode]),
    "Elu": _direct("elu", alpha=1.0),
    "Expand": lambda ops, x, shape: ops.expand(tensor(x), TensorShape(shape)),
    "Gather": _direct("gather", axis=0),
    "GatherElements": _direct("gather_elements", axis=0),
    "GatherND": _direct("gather_nd", batch_dims=0),
    "Gelu": lambda ops, x, approximate="none": ops.gelu(tensor(x)),
    "Gemm": _gemm,
    "GlobalAveragePool": _direct("global_average_pool"),
    "GlobalMaxPool": _direct("global_max_pool"),
    "GreaterOrEqual": _direct("greater_or_equal"),
    "HardSigmoid": _direct("hard_sigmoid", alpha=0.2, beta=0.5),
    "HardSwish": _direct("hard_swish"),
    "Hardmax": _direct("hardmax", axis=-1),
    "Identity": _direct("copy"),
    "InstanceNormalization": _direct("instance_normalization", epsilon=1e-5),
    "IsInf": _direct("is_inf", detect_negative=True, detect_positive=True),
    "IsNaN": _direct("is_nan"),
    "LRN": _direct("lrn", alpha=1e-4, beta=0.75, bias=1.0, size=0),
    "LayerNormalization": lambda ops, *inputs, axis=-1, epsilon=1e-5:
        ops.layer_normalization(*map(tensor, inputs), epsilon),
    "LeakyRelu": _direct("leaky_relu", alpha=0.01),
    "LessOrEqual": _direct("less_or_equal"),
    "LogSoftmax": _direct("log_softmax", axis=-1),
    "MatMul": _direct("mat_mul"),
    "MaxPool": _pool("max_pool"),
    "Mod": lambda ops, a, b, fmod=0: (ops.f_mod if fmod else ops.mod)(tensor(a), tensor(b)),
    "OneHot": _one_hot,
    "PRelu": _direct("p_relu"),
    "Pad": lambda ops, x, pads, value=None, mode="constant": ops.pad(tensor(x), plain(pads), mode, plain(value, 0.0)),
    "Range": lambda ops, *inputs: ops.range(*map(plain, inputs)),
    "Reshape": lambda ops, x, shape, allowzero=0:
        ops.reshape(tensor(x), TensorShape(x.shape).reshape(shape, bool(allowzero))),
    "Resize": _resize,
    "RoiAlign": _roi_align,
    "ScatterElements": _direct("scatter_elements", axis=0, reduction="none"),
    "ScatterND": _direct("scatter_nd", reduction="none"),
    "Selu": _direct("selu", alpha=1.67326319217681884765625, gamma=1.05070102214813232421875),
    "Shrink": _direct("shrink", bias=0.0, lambd=0.5),
    "Slice": lambda ops, x, starts, ends, axes=None, steps=None:
        ops.slice(tensor(x), *map(plain, (starts, ends, axes, steps))),
    "Softmax": _direct("softmax", axis=-1),
    "SpaceToDepth": lambda ops, x, blocksize, mode="DCR": ops.space_to_depth(tensor(x), blocksize),
    "Split": _split,
    "Swish": lambda ops, x, alpha=1.0: ops.swish(tensor(x)),
    "ThresholdedRelu": _direct("thresholded_relu", alpha=1.0),
    "Tile": lambda ops, x, repeats: ops.tile(tensor(x), plain(repeats)),
    "TopK": lambda ops, x, k, axis=-1, largest=1, sorted=1:
        ops.top_k(tensor(x), k.item(), axis, bool(largest), bool(sorted)),
    "Transpose": lambda ops, x, perm=None: ops.transpose(tensor(x), perm),
    "Trilu": lambda ops, x, k=None, upper=1: (ops.triu if upper else ops.tril)(tensor(x), plain(k, 0)),
}
# fmt: on


def check(ops, case):
    """Run a case, and compare its types, shapes and values with ONNX's, at ONNX's tolerances."""
    outputs = {"num_outputs": len(case.outputs)} if case.operator == "Split" else {}
    results = CALLS[case.operator](ops, *case.inputs, **case.attributes | outputs)
    # Sentis has no outputs for the mean and the deviation.
    expected = case.outputs[:1] if case.operator == "LayerNormalization" else case.outputs
    for result, wanted in zip(results if isinstance(results, list) else [results], expected, strict=True):
        if wanted.dtype == np.float32:
            np.testing.assert_allclose(result.numpy(), wanted, case.rtol, case.atol, strict=True)
        else:
            np.testing.assert_array_equal(result.numpy(), wanted.astype(np.int32), strict=True)
