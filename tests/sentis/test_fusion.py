import numpy as np
import pytest
from op_examples import ROUNDS, tensor

from gtpipe.errors import ArgumentError, ArgumentTypeError
from gtpipe.sentis import DataType, fused
from gtpipe.sentis.graph.fusion import fuse
from gtpipe.sentis.graph.kernel import Buffer
from gtpipe.sentis.graph.tracing import Input, TracingOps


def _sizes(x):
    return [getattr(dim, "value", dim) for dim in x.shape]


# Each keeps the rank at 4.
LINKS = [
    lambda ops, x: ops.mul(x, 0.7),
    lambda ops, x: ops.add(x, ops.sigmoid(x)),
    lambda ops, x: ops.sin(x),
    lambda ops, x: ops.where(ops.greater(x, ops.floor(x)), x, ops.neg(x)),
    lambda ops, x: ops.cast(ops.cast(ops.mul(x, 9.0), "int"), "float"),
    lambda ops, x: ops.transpose(x, [0, 1, 3, 2]),
    lambda ops, x: ops.reshape(x, np.take(_sizes(x), [0, 1, 3, 2])),
    lambda ops, x: ops.slice(x, [1, -1], [999, -999], [2, 3], [1, -1]),
    lambda ops, x: ops.pad(x, [0, 0, 1, 2, 0, 0, 0, 3], "reflect"),
    lambda ops, x: ops.pad(x, [0, 0, 0, 1, 0, 0, 2, 1]),
    lambda ops, x: ops.concat([x, ops.abs(x)], 3),
    lambda ops, x: ops.tile(x, [2]),
    lambda ops, x: ops.tril(x, 2),
    lambda ops, x: ops.resize(x, [1, 1, 1.5, 2], "linear"),
    lambda ops, x: ops.resize(x, [1, 1, 2, 0.9], "nearest"),
    lambda ops, x: ops.max_pool(x, [2, 2], [1, 1], [0, 1, 1, 0]),
    lambda ops, x: ops.average_pool(x, [4, 3], [1, 1], [2, 1, 1, 1]),
    lambda ops, x: ops.sub(x, ops.reduce_mean(x, [1], True)),
    lambda ops, x: ops.sub(x, ops.global_max_pool(x)),
    lambda ops, x: ops.softmax(x, 2),
    lambda ops, x: ops.gather(x, ops.range(-1, 30, 1), 3),
    lambda ops, x: ops.add(x, ops.random_normal(_sizes(x), 0, 1, 2.0)),
]


@pytest.mark.parametrize("number", range(14 * ROUNDS))
def test_a_fused_chain_equals_its_ops_one_at_a_time(ops, number):
    rng = np.random.default_rng(number)
    links = [
        LINKS[at] for at in (2 * number % len(LINKS), *rng.integers(len(LINKS), size=2), (2 * number + 1) % len(LINKS))
    ]
    x = tensor(rng.normal(size=[1, 3, *[[5, 7], [70, 90]][number % 2]]))

    def chain(ops, x):
        for link in links:
            x = link(ops, x)
        return x

    np.testing.assert_array_equal(fused(chain)(ops, x).numpy(), chain(ops, x).numpy(), strict=True)


def _kernels(function, shape):
    x = Input(DataType.FLOAT, shape)
    return fuse({x: Buffer(shape, x.dtype)}, [(function(TracingOps(), x), x.dtype)]).kernels


def test_cheap_ops_share_a_kernel_and_a_costly_one_that_is_read_often_is_stored():
    def feed(ops, x):
        return ops.div(ops.resize(ops.transpose(x, [2, 0, 1]), [1, 0.5, 0.5], "linear"), 255.0)

    assert len(_kernels(feed, (64, 64, 3))) == 1
    assert len(_kernels(lambda ops, x: ops.max_pool(ops.gelu(x), [5, 5], [1, 1], [0] * 4), (1, 1, 64, 64))) == 2


def test_a_fused_function_may_give_several_results_and_hold_tensors(ops):
    offset = tensor(np.array([10.0, 20.0]))
    both = fused(lambda ops, a, b: (ops.add(a, offset), ops.mul(a, b), a))
    results = both(ops, tensor(np.array([1.0, 2.0])), tensor(np.array([3.0])))
    assert [result.numpy().tolist() for result in results] == [[11, 22], [3, 6], [1, 2]]


@pytest.mark.parametrize("function", [lambda ops, x: 3, lambda ops, x: ops.non_zero(x)])
def test_a_fused_function_must_give_tensors_of_known_shape(ops, function):
    with pytest.raises(ArgumentTypeError, match="must return results of `ops`"):
        fused(function)(ops, tensor(np.ones(2)))


def test_an_unknown_axis_that_turns_out_empty_is_reported():
    x = Input(DataType.FLOAT, ["N"])
    with pytest.raises(ArgumentError, match="reduce_sum: An empty axis"):
        fuse({x: Buffer((0,), x.dtype)}, [(TracingOps().reduce_sum(x, [0], True), x.dtype)])
