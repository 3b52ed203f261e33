"""Every op against its NumPy reference, and every shape rule against the real result."""

import itertools

import numpy as np
import pytest
from op_examples import assert_matches, check, examples, listed, reference, tensor, with_arrays_as

from gtpipe.sentis import CPUOps, GPUPixelOps
from gtpipe.sentis.graph.program import Program
from gtpipe.sentis.graph.tracing import Input, RaggedSymbol, TracingOps
from gtpipe.sentis.ops import OPS
from gtpipe.sentis.ops.declaration import operands_of

# Their rules need these lengths outright.
KNOWN_LAST_AXIS = {"gather_nd", "grid_sample", "roi_align"}
# Past 1e5, the sine and its kin come from each backend's C library.
ROUNDING_ALIKE = [
    name
    for name, op in OPS.items()
    if op.family in ("elementwise", "activations", "resize", "sampling", "pooling", "random")
    and name not in ("sin", "cos", "tan")
]
HAND_WRITTEN = """arg_max conv conv_transpose cum_sum dense id_stats instance_normalization layer_normalization mat_mul
    mat_mul_2d nms non_zero reduce_mean scatter_elements scatter_nd softmax top_k""".split()  # noqa: SIM905


@pytest.mark.parametrize("name", OPS)
def test_an_op_equals_its_reference(ops, name):
    for arguments in examples(name):
        check(ops, name, *arguments)


@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
@pytest.mark.parametrize("name", ROUNDING_ALIKE)
def test_both_backends_round_alike(backend, name):
    for arguments in examples(name, ["small", "large"]):
        on_cpu, on_gpu = (getattr(ops(), name)(*with_arrays_as(tensor, arguments)) for ops in (CPUOps, GPUPixelOps))
        np.testing.assert_array_equal(on_gpu.numpy(), on_cpu.numpy(), strict=True)


@pytest.mark.parametrize("name", OPS)
def test_a_shape_rule_holds_whatever_is_unknown(name):
    rng = np.random.default_rng(0)

    def vague(array):
        # A param stands for one length, so it is named after it. A rule may take it that the length is not 0.
        dims = [size and [size, None, chr(0x100 + size)][rng.integers(3)] for size in array.shape]
        if name in KNOWN_LAST_AXIS:
            dims[-1] = array.shape[-1]
        return Input(tensor(array).data_type, dims)

    for arguments in examples(name):
        expected = reference(name, arguments)
        for _ in range(4):
            symbols = listed(getattr(TracingOps(), name)(*with_arrays_as(vague, arguments)))
            for symbol, array in zip(symbols, expected, strict=True):
                assert symbol.data_type.dtype == array.dtype
                for dim, size in zip(symbol.shape, array.shape, strict=True):
                    assert (dim.value if dim.is_value else ord(dim.param) - 0x100 if dim.is_param else size) == size


@pytest.mark.parametrize("name", HAND_WRITTEN)
def test_items_of_a_batch_stay_apart_whichever_operands_they_share(device, name):
    for arguments in examples(name, ["small"]):
        count = len(operands_of(dict(enumerate(with_arrays_as(_input, arguments)))))
        for shared in {(), (0,), tuple(range(1, count)), tuple(range(count))}:
            _check_batch(device, name, arguments, shared)


def _input(array):
    return Input(tensor(array).data_type, array.shape)


def _check_batch(device, name, arguments, shared, items=3):
    rng, batches, places = np.random.default_rng(1), {}, itertools.count()

    def operand(array):
        if next(places) in shared:
            return tensor(array)
        symbol = _input(array)
        batches[symbol] = np.stack([rng.permutation(array.ravel()).reshape(array.shape) for _ in range(items)])
        return symbol

    operands = with_arrays_as(operand, arguments)
    traced = getattr(TracingOps(), name)(*operands)
    outputs = traced.operands if isinstance(traced, RaggedSymbol) else listed(traced)
    inputs = {symbol: symbol.dtype for symbol in batches}
    program = Program(inputs, [(symbol, symbol.data_type.dtype) for symbol in outputs], device)
    executable = program.for_shapes(tuple(symbol.sizes for symbol in batches))
    arrays = executable.allocate(items)
    executable.run(items, [device.upload(batch) for batch in batches.values()], arrays)
    for item in range(items):
        results = [device.download(array)[item] for array in arrays]
        if isinstance(traced, RaggedSymbol):
            results = [results[0].take(range(results[1]), traced.ragged_axis)]
        own = [
            batches[value][item, ...] if isinstance(value, Input) else given
            for value, given in zip(operands, arguments, strict=True)
        ]
        for result, expected in zip(results, reference(name, own), strict=True):
            assert_matches(result, expected, context=f"shared: {shared}")
