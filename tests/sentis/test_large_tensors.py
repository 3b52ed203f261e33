"""The paths that only long lines and large tensors take: segments, tiles, regions and several threads."""

import numpy as np
import pytest
from op_examples import check, tensor

from gtpipe.sentis import CPUOps

LINES = [((3, 20011), 1), ((2, 2100, 37), 1), ((70001, 3), 0), ((700, 801), -1), ((2, 21, 13001), 1)]


def floats(*shape, mean=0):
    return np.random.default_rng(shape).normal(mean, 1, shape).astype(np.float32)


def ints(high, *shape):
    return np.random.default_rng(shape).integers(-high, high, shape, np.int32)


@pytest.mark.parametrize(("shape", "axis"), LINES)
def test_along_an_axis(ops, shape, axis):
    x, whole = floats(*shape, mean=1), ints(50, *shape)
    for name in ("reduce_mean", "reduce_max", "reduce_l2", "reduce_log_sum_exp"):
        check(ops, name, x, [axis], False)
    check(ops, "reduce_sum_square", whole, [axis], True)
    check(ops, "softmax", x, axis)
    check(ops, "log_softmax", x, axis)
    for flag in (False, True):
        check(ops, "arg_max", whole, axis, False, flag)
        check(ops, "arg_min", x, axis, True, flag)
        check(ops, "cum_sum", x, axis, flag, not flag)
        check(ops, "cum_sum", whole, axis, flag, flag)


@pytest.mark.parametrize(("shape", "axis"), LINES)
def test_top_k_with_ties(ops, shape, axis):
    x = ints(300, *shape).astype(np.float32)
    for k in (1, 5, 100, 1000, 1025, shape[axis]):
        check(ops, "top_k", x, min(k, shape[axis]), axis, k % 2 == 0, True)


def test_a_long_sum_keeps_its_precision(ops):
    total = ops.reduce_sum(tensor(np.full(2**24 + 5, 0.1, np.float32)), None, False)
    assert total.numpy() == pytest.approx((2**24 + 5) * 0.1, 1e-5)


def test_normalizations(ops):
    check(ops, "instance_normalization", floats(2, 3, 300, 301, mean=5), floats(3), floats(3, mean=1), 1e-5)
    check(ops, "layer_normalization", floats(3, 20011, mean=5), floats(20011), floats(20011, mean=1), 1e-5)


def test_products(ops):
    check(ops, "mat_mul", floats(400, 1100), floats(1100, 70))
    check(ops, "mat_mul", floats(2, 50, 40, 3), floats(3, 4))
    check(ops, "conv", floats(1, 130, 9, 70), floats(20, 130, 3, 3), floats(20), 1, [1, 1], [1] * 4, [1, 1], "relu")
    for side in (7, 9, 14):  # short lines, and a last tile of 49, 17 or 4 columns
        check(
            ops, "conv", floats(1, 4, side, side), floats(200, 4, 3, 3), floats(200), 1, [1, 1], [1] * 4, [1, 1], "none"
        )
    for step in (2, 3):
        check(ops, "conv", floats(2, 3, 31, 301), floats(9, 3, 3, 5), None, 1, [step] * 2, [2] * 4, [1, 2], "none")
    check(ops, "conv_transpose", floats(2, 5, 40, 70), floats(5, 9, 4, 4), floats(9), [2, 2], [1] * 4, [1, 0], "relu")
    check(ops, "conv", floats(1, 2, 90, 130), floats(2, 1, 11, 11), floats(2), 2, [1, 1], [5] * 4, [1, 1], "relu")


def test_selections(ops):
    corners = floats(3000, 2) * 30
    check(ops, "nms", np.hstack([corners, corners + 8 + floats(3000, 2, mean=1)]), floats(3000), 0.4, -1.0)
    check(ops, "non_zero", ints(2, 3, 70, 301))
    for mode in ("none", "add", "mul"):
        check(ops, "scatter_elements", ints(9, 2, 50), ints(50, 2, 3000), ints(9, 2, 3000) | 1, 1, mode)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "symmetric"])
def test_borders(ops, mode):
    check(ops, "pad", floats(2, 300, 1100), [0, 3, 40, 0, -2, 7], mode, 9.0)


def test_changes_of_layout(ops):
    check(ops, "transpose", floats(3, 333, 601), [0, 2, 1])
    check(ops, "transpose", ints(99, 2, 40, 70, 50), [0, 2, 3, 1])
    check(ops, "transpose", floats(2, 3, 301, 333), [0, 2, 3, 1])
    check(ops, "transpose", floats(2, 301, 333, 3), [0, 3, 1, 2])
    for mode in ("nearest", "linear"):
        check(ops, "resize", floats(2, 101, 333), [1, 2, 2], mode)


def test_values_that_need_the_c_library_among_those_that_do_not(ops):
    x = floats(3, 2000)
    x[1, 700] = 1e12
    check(ops, "sin", x)
    check(ops, "f_mod", x, floats(3, 1))


def test_the_number_of_threads_changes_no_bit():
    x = tensor(floats(2, 8, 300, 301))
    calls = [
        lambda ops: ops.reduce_sum(x, None, False),
        lambda ops: ops.reduce_mean(x, [2], False),
        lambda ops: ops.softmax(x, 1),
        lambda ops: ops.top_k(x, 3, 2, True, True)[1],
        lambda ops: ops.transpose(x, [0, 1, 3, 2]),
        lambda ops: ops.conv(x, tensor(floats(4, 8, 3, 3)), None, 1, [1, 1], [1] * 4, [1, 1], "none"),
    ]
    for call in calls:
        np.testing.assert_array_equal(call(CPUOps(threads=1)).numpy(), call(CPUOps(threads=5)).numpy())
