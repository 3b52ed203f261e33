"""The ops that sample through a matrix, against exact geometry and against their twins."""

import numpy as np
import pytest
from nvrtc_device import NvrtcDevice
from op_examples import tensor

from gtpipe.errors import ArgumentError
from gtpipe.sentis import DataType
from gtpipe.sentis.cpu.gathers import load_whole_pixels
from gtpipe.sentis.graph.expr import Type, terms, walk
from gtpipe.sentis.graph.fusion import fuse
from gtpipe.sentis.graph.kernel import Buffer
from gtpipe.sentis.graph.program import Program
from gtpipe.sentis.graph.tracing import Input, TracingOps
from gtpipe.sentis.ops.warps import (
    MATRIX_SHAPE,
    MOST_SIDE,
    fill_outside,
    fixed_point,
    warp_antialiased,
    warp_bilinear,
    warp_nearest,
)

AXES = 1, 0


def graph(op, image, size, aligned):
    """The inputs and the result of a warp. Masks get -1 outside."""
    ops, matrix = TracingOps(), Input(DataType.INT, MATRIX_SHAPE)
    x = Input(DataType.FLOAT if op is warp_bilinear else DataType.INT, image.shape, image.dtype)
    result = op(ops, x, matrix, ops.constant_of_shape(size, 0), AXES, aligned)
    frame = Input(DataType.INT, [2])
    if image.dtype == np.int32:
        result = fill_outside(ops, result, ops.constant_of_shape([], -1), matrix, frame, AXES, aligned)
    return [x, matrix, frame], result


def warped(device, op, image, matrices, size, aligned=False):
    """One image through each of the (2, 3) matrices."""
    inputs, result = graph(op, image, size, aligned)
    count, program = len(matrices), Program({x: x.dtype for x in inputs}, [(result, result.data_type.dtype)], device)
    frames = np.tile(np.int32(image.shape[1::-1]), (count, 1))
    arrays = np.stack([image] * count), fixed_point(np.array(matrices, float), op is warp_bilinear), frames
    executable = program.for_shapes(tuple(array.shape[1:] for array in arrays))
    outputs = executable.allocate(count)
    executable.run(count, [device.upload(np.ascontiguousarray(array)) for array in arrays], outputs)
    return device.download(outputs[0])


def centres(matrix, size):
    rows, columns = np.indices(size[::-1]) + 0.5
    return [a * columns + b * rows + shift for a, b, shift in matrix]


def tent_filtered(image, matrix, size):
    weights = [
        np.maximum(1 - np.abs(np.clip(at - 0.5, 0, length - 1)[..., None] - np.arange(length)), 0)
        for at, length in zip(centres(matrix, size), image.shape[1::-1], strict=True)
    ]
    return np.einsum("ijx,ijy,yx...->ij...", *weights, image, optimize=True)


def random_matrices(seed):
    return np.random.default_rng(seed).normal(size=(6, 2, 3)) * [1, 1, 9]


@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize(("old", "new"), [(MOST_SIDE, MOST_SIDE), (30000, 22500), (32767, MOST_SIDE), (100_000, 30001)])
def test_nearest_is_exact_along_the_longest_side(device, old, new, aligned):
    """A resize, with its ties; its mirror image; and shifts by whole and half pixels."""
    halves = [(1, 0), (-1, 2 * old), (1, -14), (1, 1), (1, -1), (-1, old)]
    matrices = [[[sign * old / new, 0, shift / 2], [0, 1, 0]] for sign, shift in halves]
    ids = np.tile(np.arange(old, dtype=np.int32), (2, 1))
    results = warped(device, warp_nearest, ids, matrices, (new, 2), aligned)
    for result, (sign, shift) in zip(results, halves, strict=True):
        expected = (sign * (2 * np.arange(new) + 1) * old + shift * new) // (2 * new)
        np.testing.assert_array_equal(result, [np.where((expected >= 0) & (expected < old), expected, -1)] * 2)


def test_nearest_follows_any_matrix(device):
    ids, matrices = np.arange(23 * 31, dtype=np.int32).reshape(23, 31), random_matrices(0)
    for result, matrix in zip(warped(device, warp_nearest, ids, matrices, (41, 27)), matrices, strict=True):
        x, y = np.floor(centres(matrix, (41, 27)))
        np.testing.assert_array_equal(result, np.where((x >= 0) & (x < 31) & (y >= 0) & (y < 23), y * 31 + x, -1))


@pytest.mark.parametrize("shape", [(13, 17), (13, 17, 3), (13, 17, 4), (1, 17, 3), (13, 1, 3)])
def test_bilinear_is_a_tent_filter(device, shape):
    image, matrices = np.random.default_rng(1).integers(256, size=shape, dtype=np.uint8), random_matrices(2)
    for result, matrix in zip(warped(device, warp_bilinear, image, matrices, (41, 27)), matrices, strict=True):
        np.testing.assert_allclose(result, tent_filtered(image, matrix, (41, 27)), atol=1e-4)


def test_bilinear_moves_whole_pixels_without_changing_a_float(device):
    image = np.random.default_rng(3).normal(size=(3, MOST_SIDE)).astype(np.float32) ** 5
    matrices = [[[1, 0, 0], [0, 1, 0]], [[-1, 1e-16, MOST_SIDE], [-1e-16, -1, 3]]]
    results = warped(device, warp_bilinear, image, matrices, (MOST_SIDE, 3))
    np.testing.assert_array_equal(results, [image, image[::-1, ::-1]])


@pytest.mark.parametrize("op", [warp_bilinear, warp_nearest])
@pytest.mark.parametrize("shape", [(9, 9, 3), (2, 2, 3), (1, 9, 3), (9, 1, 3), (1, 1, 3), (9, 9, 2), (9, 9, 4), (9, 9)])
def test_loads_of_whole_pixels_stay_inside_the_image(op, shape):
    inputs, result = graph(op, np.zeros(shape, np.uint8), (64, 64), aligned=False)
    (kernel,) = fuse({x: Buffer(x.sizes, x.dtype) for x in inputs}, [(result, result.data_type.dtype)]).kernels
    words = [expr for expr in walk(load_whole_pixels(kernel).expressions) if expr.op == "word"]
    assert words or shape != (9, 9, 3)
    for word in words:
        multiples, offset = terms(word.args[0])
        del multiples[kernel.loops[0].counter]
        low, high = (offset + sum(getattr(at, end) * by for at, by in multiples.items()) for end in ("low", "high"))
        assert low >= 0 and high + (4 if word.type is Type.INT else 8) <= np.prod(shape)


@pytest.mark.parametrize(("axes", "shape"), [((1, 0), (19, 23, 2)), ((2, 1), (2, 19, 23))])
def test_the_twins_give_what_the_kernels_do(ops, axes, shape):
    x, grid = np.random.default_rng(4).normal(size=shape), np.zeros((17, 8), np.int32)
    (turning,) = fixed_point(np.array([[[1.3, -0.6, 2], [0.7, 1.1, -3.1]]]), interpolates=False)  # which has ties
    (shrinking,) = fixed_point(np.array([[[-1.3, 0, 23], [0, 5.2, -9]]]), interpolates=True)
    calls = [
        (warp_nearest, x, turning, grid, axes, False),
        (warp_bilinear, x, turning, grid, axes, False),
        (fill_outside, x, np.array(7.0), turning, np.int32([20, 15]), axes, False),
        *((warp_antialiased, x, shrinking, grid, np.zeros((4, 11), np.int32), axes, side) for side in range(2)),
    ]
    for op, *arguments in calls:
        result = op(ops, *(tensor(each) if isinstance(each, np.ndarray) else each for each in arguments))
        np.testing.assert_allclose(result.numpy(), op.reference(*arguments), atol=1e-5, err_msg=op.name)


def test_a_side_that_the_arithmetic_cannot_hold_is_refused():
    with pytest.raises(ArgumentError, match="sides of at most 32768"):
        graph(warp_nearest, np.zeros((2, 2), np.int32), (MOST_SIDE + 1, 2), aligned=True)


def test_the_cuda_kernels_compile():
    device = NvrtcDevice()
    warped(device, warp_bilinear, np.zeros((13, 17, 3), np.uint8), random_matrices(0), (41, 27))
    warped(device, warp_nearest, np.zeros((23, 31), np.int32), random_matrices(0), (41, 27))
    assert len(device.sources) == 2
