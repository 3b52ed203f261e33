"""Where Unity's code misses its own intent, the intended value. D11 and D14 to D16 are with their classes."""

import math

import numpy as np
import pytest
from op_examples import tensor

from gtpipe.errors import ArgumentError


def floats(values):
    return tensor(np.array(values, np.float32))


def ints(values):
    return tensor(np.array(values, np.int32))


def values(result):
    return result.numpy().tolist()


def test_d1_one_hot_on_an_early_axis(ops):
    hot = ops.one_hot(ints([[[0, 1, 1], [1, 0, 0]]]), 1, 2, 0, 1)
    assert values(hot) == [[[[1, 0, 0], [0, 1, 1]], [[0, 1, 1], [1, 0, 0]]]]


def test_d2_indices_may_be_smaller_than_the_tensor(ops):
    x = ints([[0, 1, 2], [3, 4, 5]])
    assert values(ops.gather_elements(x, ints([[0], [0]]), 1)) == [[0], [3]]
    assert values(ops.scatter_elements(x, ints([[1, 1]]), ints([[10, 20]]), 0, "add")) == [[0, 1, 2], [13, 24, 5]]
    assert values(ops.scatter_elements(x, ints([[2], [0]]), ints([[3], [2]]), 1, "mul")) == [[0, 1, 6], [6, 4, 5]]


def test_d3_the_smallest_of_negative_values(ops):
    assert [*map(values, ops.top_k(floats([-5, -4, -1]), 2, 0, False, True))] == [[-5, -4], [0, 1]]


@pytest.mark.parametrize("name", ["sum", "mean", "min", "max"])
def test_d4_a_list_of_one(ops, name):
    assert values(getattr(ops, name)([floats([3, -7])])) == [3, -7]


def test_d5_split_goes_to_the_end_by_default(ops):
    assert values(ops.split(ints([1, 2, 3]), 0, 1)) == [2, 3]


def test_d6_a_start_far_below_is_clamped(ops):
    assert values(ops.slice(ints([1, 2, 3]), [-100], [2])) == [1, 2]


def test_d7_a_large_mean_does_not_spoil_the_variance(ops):
    x = floats([[[1e7 - 1, 1e7 + 1] * 50]])
    by_channel = ops.instance_normalization(x, floats([1]), floats([0]), 0)
    by_row = ops.layer_normalization(x, floats([1] * 100), floats([0] * 100), 0)
    assert values(by_channel) == values(by_row) == [[[-1, 1] * 50]]


def test_d8_rectifiers_are_exact(ops):
    x = floats([-math.inf, 2.0**-100, 2.0**100, -1])
    assert values(ops.relu(x)) == [0, 2.0**-100, 2.0**100, 0]
    assert values(ops.relu6(x)) == [0, 2.0**-100, 6, 0]
    assert values(ops.leaky_relu(x, 3)) == [-math.inf, 2.0**-100, 2.0**100, -3]


def test_d9_resize_does_what_its_modes_say(ops):
    x = floats([[[[0, 1, 2]]]])
    with pytest.raises(ArgumentError, match="cubic"):
        ops.resize(x, [1, 1, 1, 2], "cubic")
    stretched = ops.resize(x, [1, 1, 1, 4], "nearest", "round_prefer_floor", "align_corners")
    assert values(stretched) == [[[[0] * 3 + [1] * 6 + [2] * 3]]]


def test_d10_a_negative_base_has_only_whole_powers(ops):
    np.testing.assert_allclose(ops.pow(floats([-4]), floats([0.5, 3])).numpy(), [math.nan, -64], 1e-6)


def test_d12_convolutions_of_high_rank(ops):
    x, k = floats([[[[[1, -2]]]]]), floats([[[[[3]]]]])
    assert values(ops.conv_transpose(x, k, None, [1, 1, 2], [0] * 6, [0] * 3, "relu")) == [[[[[3, 0, 0]]]]]
    x, k = floats([[[[[[1, -2]]]]]]), floats([[[[[[3]]]]]])
    assert values(ops.conv(x, k, None, 1, [1] * 4, [0] * 8, [1] * 4, "none")) == [[[[[[3, -6]]]]]]


def test_d13_scatter_nd(ops):
    x, places, updates = floats([1, 2, 3]), ints([[-1], [2], [0]]), floats([4, 5, 6])
    for mode, expected in (("none", [6, 2, 5]), ("add", [7, 2, 12]), ("mul", [6, 2, 60])):
        assert values(ops.scatter_nd(x, places, updates, mode)) == expected
    assert values(ops.scatter_nd(x, ints(np.empty((0, 1))), floats([]), "add")) == [1, 2, 3]
