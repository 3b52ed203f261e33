"""BurstCPUOps against onnxruntime, and against NumPy where ONNX has no such operator."""

import functools

import numpy as np
import onnx
import onnxruntime
import pytest

from gtpipe.errors import ArgumentError
from gtpipe.sentis.barracuda import BurstCPUOps, FusedActivation, Tensor, TensorShape

OPS = BurstCPUOps()
# Barracuda's (x, y) and (left, top, right, bottom), which differ on every side (D14), and the same as ONNX says it.
WINDOW, ONNX_WINDOW = ([2, 1], [2, 0, 1, 1]), {"strides": [1, 2], "pads": [0, 2, 1, 1]}


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def burst(name, *arguments):
    def wrapped(value):
        if isinstance(value, list):
            return [wrapped(item) for item in value]
        return Tensor.from_numpy(value) if isinstance(value, np.ndarray) else value

    return getattr(OPS, name)(*map(wrapped, arguments)).numpy()


def runtime(operator, *inputs, **attributes):
    helper, feed = onnx.helper, {f"x{at}": array for at, array in enumerate(inputs)}
    *given, result = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in (*feed, "y"))
    graph = helper.make_graph([helper.make_node(operator, feed, ["y"], **attributes)], "test", given, [result])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)[0]


def runtime_nhwc(operator, x, *inputs, **attributes):
    return runtime(operator, x.transpose(0, 3, 1, 2), *inputs, **attributes).transpose(0, 2, 3, 1)


def assert_close(result, expected):
    expected = expected[:, None, None] if expected.ndim == 2 else expected
    np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-5, strict=True)


def activation(name, x):
    match name:
        case "none":
            return x
        case "relu6":
            return runtime("Clip", x, np.zeros((), np.float32), np.array(6, np.float32))
        case "swish":
            return x * runtime("Sigmoid", x)
    return runtime(name.title(), x)


ACTIVATIONS = [member.name.lower() for member in FusedActivation]


@pytest.mark.parametrize("name", [*ACTIVATIONS[1:], "abs", "ceil", "floor", "reciprocal"])
def test_unary(name):
    x = 3 * random(2, 3, 4, 5)
    assert_close(burst(name, x), activation(name, x))


def test_unary_with_parameters():
    x = random(2, 3, 4, 5)
    assert_close(burst("leaky_relu", x, 1.5), runtime("LeakyRelu", x, alpha=1.5))
    assert_close(burst("elu", x, 0.5), runtime("Elu", x, alpha=0.5))
    assert_close(burst("selu", x, 0.5, 2), runtime("Selu", x, alpha=0.5, gamma=2.0))
    assert_close(burst("pow", x, 3), x**3)


def test_tanh_saturates():
    result = burst("tanh", np.array([8.317766, -8.317766, 8, np.nan])).ravel()
    assert result[:2].tolist() == [1, -1] and result[2] < 1 and np.isnan(result[3])


def test_clip_tests_the_lower_bound_first():
    x = np.array([-5, 0, 1, 5])
    assert burst("clip", x, -1, 2).ravel().tolist() == [-1, 0, 1, 2]
    assert burst("clip", x, 1, -1).ravel().tolist() == [1, 1, -1, -1]


def test_d8_rectifiers_are_exact():
    x = np.array([-np.inf, 1e-30, 1e30], np.float32)
    assert burst("relu", x).ravel().tolist() == [0, x[1], x[2]]
    assert burst("relu6", x).ravel().tolist() == [0, x[1], 6]
    assert burst("leaky_relu", x, 2).ravel().tolist() == [-np.inf, x[1], x[2]]


FOLDS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "min": np.minimum, "max": np.maximum}


@pytest.mark.parametrize(("name", "combine"), [*FOLDS.items(), ("pow", np.power)])
def test_lists_fold_from_the_left_with_axes_matched_by_name(name, combine):
    a, b, c = np.abs(random(1, 2, 4, 3)), random(2, 3), random(1, 1, 4, 1)
    assert_close(burst(name, [a, b, c]), functools.reduce(combine, [a, b[:, None, None], c]))


@pytest.mark.parametrize("name", [*FOLDS, "pow"])
def test_d4_a_list_of_one_is_copied(name):
    x = random(2, 3, 4, 5)
    result = burst(name, [x])
    assert np.array_equal(result, x) and not np.shares_memory(result, x)


@pytest.mark.parametrize(("name", "operator"), [("softmax", "Softmax"), ("log_softmax", "LogSoftmax")])
def test_softmax_flattens_each_sample(name, operator):
    x = random(2, 3, 4, 5)
    assert_close(burst(name, x), runtime(operator, x.reshape(2, -1)))


@pytest.mark.parametrize(("x_transpose", "y_transpose"), [(False, False), (True, False), (False, True), (True, True)])
def test_mat_mul(x_transpose, y_transpose):
    x, y = random(4, 3) if x_transpose else random(3, 4), random(5, 4) if y_transpose else random(4, 5)
    expected = runtime("Gemm", x, y, transA=int(x_transpose), transB=int(y_transpose))
    assert_close(burst("mat_mul", x, x_transpose, y[:, :, None, None], y_transpose), expected)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_dense(name):
    x, w, b = random(4, 3, 2, 2), random(12, 5) / 4, random(5)
    assert_close(burst("dense", x, w, b, name), activation(name, runtime("Gemm", x.reshape(4, -1), w, b)))


@pytest.mark.parametrize(("name", "depth", "count", "group"), [("conv_2d", 3, 4, 1), ("depthwise_conv_2d", 1, 3, 3)])
def test_d14_convolutions(name, depth, count, group):
    x, k, b = random(2, 7, 9, 3), random(2, 3, depth, count), random(count)
    expected = runtime_nhwc("Conv", x, k.transpose(3, 2, 0, 1), b, group=group, **ONNX_WINDOW)
    assert_close(burst(name, x, k, b, *WINDOW, FusedActivation.SIGMOID), runtime("Sigmoid", expected))


@pytest.mark.parametrize(("name", "operator"), [("max_pool_2d", "MaxPool"), ("avg_pool_2d", "AveragePool")])
def test_d14_pooling(name, operator):
    x = random(2, 7, 9, 3)
    assert_close(burst(name, x, [3, 2], *WINDOW), runtime_nhwc(operator, x, kernel_shape=[2, 3], **ONNX_WINDOW))
    assert_close(burst(f"global_{name}", x), runtime_nhwc(f"Global{operator}", x))


@pytest.mark.parametrize("name", ["max_pool_2d", "avg_pool_2d"])
def test_a_window_wholly_in_padding_gives_zero(name):
    result = burst(name, np.full((1, 1, 2, 1), -3), [2, 1], [1, 1], [2, 0, 0, 1])
    assert result[0, :, :, 0].tolist() == [[0, -3, -3], [0, 0, 0]]


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (1, 3, 4, 5), (2, 3, 4, 5)])
def test_d15_slopes_repeat_across_the_batch(shape):
    x, slopes = random(2, 3, 4, 5), np.abs(random(*shape))
    assert_close(burst("p_relu", x, slopes.reshape(len(slopes), -1)), runtime("PRelu", x, slopes))


@pytest.mark.parametrize("shape", [(1,), (5,), (2, 3, 4, 5)])
def test_d16_every_form_of_scale_bias(shape):
    x, s, b = random(2, 3, 4, 5), random(*shape) + 2, random(*shape) ** 2
    assert_close(burst("scale_bias", x, s, b), x * s + b)


def test_changes_of_shape():
    x = random(2, 1, 4, 3)
    assert_close(burst("copy_and_reshape", x, TensorShape(6, 4)), x.reshape(6, 4))
    assert_close(burst("generic_broadcast", x, (2, 5, 4, 3)), x.repeat(5, 1))
    assert_close(burst("neg", x.reshape(2, 1, 1, 4, 1, 1, 1, 3)), -x.reshape(2, 1, 1, 4, 1, 1, 1, 3))


X, DEEP = random(2, 3, 4, 5), random(1, 1, 2, 1, 2, 3, 4, 5)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("add", [[]], "at least one"),
        ("add", [[X, random(3, 5)]], "do not broadcast"),
        ("mul", [[DEEP, DEEP]], "S, R, T and D"),
        ("pow", [X], "'alpha' must be a number"),
        ("pow", [[X, X], 2], "'alpha' must be left out"),
        ("p_relu", [X, random(5)], "each of the 60 values"),
        ("scale_bias", [X, random(4), random(4)], "1 value, 5 values"),
        ("scale_bias", [X, random(5), random(1)], "the shape of 's'"),
        ("mat_mul", [X, False, random(60, 2), False], "at most two dims"),
        ("mat_mul", [random(2, 3), False, random(2, 3), False], ""),
        ("dense", [X, random(5, 2), random(2), "none"], "each of the 60 values"),
        ("dense", [X, random(60, 2), random(3), "none"], "'b' must have 2 values"),
        ("conv_2d", [X, random(1, 1, 4, 2), random(2), *WINDOW, "none"], r"\(height, width, 5, out\)"),
        ("depthwise_conv_2d", [X, random(1, 1, 1, 10), random(10), *WINDOW, "none"], r"\(height, width, 1, 5\)"),
        ("max_pool_2d", [X, [2, 2], [1, 1], [0, 0]], "left, top, right, bottom"),
        ("avg_pool_2d", [X, [2, 2], [0, 1], [0] * 4], "at least 1"),
        ("copy_and_reshape", [X, (2, 3)], "as many elements"),
        ("generic_broadcast", [X, (1, 3, 4, 5)], "keep each dim"),
    ],
)
def test_bad_arguments_name_the_method(name, arguments, message):
    with pytest.raises(ArgumentError, match=f"^{name}: .*{message}"):
        burst(name, *arguments)
