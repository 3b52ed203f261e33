"""The GPU kernels of matrix products and convolutions. CuPy reaches cuBLAS, but not cuDNN."""

import functools

from gtpipe._integers import ceil_div
from gtpipe.sentis.device import Device, DeviceArray
from gtpipe.sentis.gpu.runtime import configured, launch, power_of_two
from gtpipe.sentis.products import Product, as_matrices, product_kernels

_BLOCK, _MOST_ROWS, _COLUMNS = 128, 16, 4

# A thread keeps ROWS by COLUMNS sums. The weights come through shared memory, and the image straight from the cache.
_MULTIPLY = """
extern "C" __global__ void __launch_bounds__(BLOCK) kernel(
        float* __restrict__ out, const float* __restrict__ a, const float* __restrict__ b,
        const float* __restrict__ bias, const long long* __restrict__ starts, const long long* __restrict__ taps,
        const long long* __restrict__ lines, long long rows, long long columns, long long depth, long long width,
        long long step, long long bands, long long tiles) {
    __shared__ __align__(16) float weights[BLOCK][ROWS];
    __shared__ OFFSET offsets[BLOCK];
    const long long plane = blockIdx.x / (unsigned)bands / (unsigned)tiles, top = blockIdx.x % (unsigned)bands * ROWS;
    const OFFSET left = (OFFSET)(blockIdx.x / (unsigned)bands % (unsigned)tiles) * BLOCK * COLUMNS + threadIdx.x;
    starts += 4 * plane;
    a += starts[0], b += starts[1], bias += starts[2], out += starts[3];
    const float* sources[COLUMNS];
    float sums[ROWS][COLUMNS];
    #pragma unroll
    for (int c = 0; c < COLUMNS; ++c) {
        OFFSET column = min(left + c * BLOCK, (OFFSET)columns - 1), line = column / (OFFSET)width;
        sources[c] = b + lines[line] + (column - line * width) * step;
        #pragma unroll
        for (int r = 0; r < ROWS; ++r) sums[r][c] = BIASED ? bias[min(top + r, rows - 1)] : 0;
    }
    for (long long first = 0; first < depth; first += BLOCK) {
        const int terms = min(depth - first, (long long)BLOCK);
        __syncthreads();
        if (threadIdx.x < terms) {
            offsets[threadIdx.x] = taps[first + threadIdx.x];
            #pragma unroll
            for (int r = 0; r < ROWS; ++r)
                weights[threadIdx.x][r] = a[min(top + r, rows - 1) * depth + first + threadIdx.x];
        }
        __syncthreads();
        #pragma unroll 4
        for (int t = 0; t < terms; ++t) {
            float values[COLUMNS];
            #pragma unroll
            for (int c = 0; c < COLUMNS; ++c) values[c] = __ldg(sources[c] + offsets[t]);
            #pragma unroll
            for (int r = 0; r < ROWS; ++r)
                #pragma unroll
                for (int c = 0; c < COLUMNS; ++c) sums[r][c] = fmaf(weights[t][r], values[c], sums[r][c]);
        }
    }
    out += top * columns + left;
    #pragma unroll
    for (int r = 0; r < ROWS; ++r)
        #pragma unroll
        for (int c = 0; c < COLUMNS; ++c)
            if (top + r < rows && left + c * BLOCK < columns)
                out[r * columns + c * BLOCK] = RELU && sums[r][c] < 0 ? 0 : sums[r][c];
}"""


@functools.lru_cache(256)
def _tables(device: Device, product: Product) -> list[DeviceArray]:
    """Upload a product's tables of offsets, once."""
    return [device.upload(table) for table in (product.starts, product.taps, product.lines)]


def _multiply(
    device: Device, product: Product, out: DeviceArray, a: DeviceArray, b: DeviceArray, bias: DeviceArray, relu: bool
) -> None:
    rows = min(power_of_two(product.rows), _MOST_ROWS)
    bands, tiles = ceil_div(product.rows, rows), ceil_div(product.columns, _BLOCK * _COLUMNS)
    offset = "int" if max(b.size, product.columns) < 2**30 else "long long"
    sizes = {"BLOCK": _BLOCK, "ROWS": rows, "COLUMNS": _COLUMNS}
    source = configured(_MULTIPLY, OFFSET=offset, BIASED=bias is not None, RELU=relu, **sizes)
    arrays = out, a, b, a if bias is None else bias, *_tables(device, product)
    layout = product.rows, product.columns, len(product.taps), product.width, product.step, bands, tiles
    launch(source, len(product.starts) * bands * tiles * _BLOCK, (*arrays, *layout), _BLOCK)


def matrix_product(
    device: Device, out: DeviceArray, x: DeviceArray, y: DeviceArray, x_transpose: bool, y_transpose: bool
) -> None:
    """Run the stage `matrix_product` with cuBLAS."""
    x, y = as_matrices(x, y)
    x = x.swapaxes(-1, -2) if x_transpose else x
    y = y.swapaxes(-1, -2) if y_transpose else y
    if y[0].size == y.shape[-2] * y.shape[-1] and not x_transpose:
        # One matrix on the right: all those on the left are one tall matrix.
        x, y = x.reshape(len(x), -1, x.shape[-1]), y.reshape(len(y), *y.shape[-2:])
    out = out.reshape(len(out), *map(max, x.shape[1:-2], y.shape[1:-2]), x.shape[-2], y.shape[-1])
    # Item by item, since cuBLAS chooses its order of summation by the size of the call.
    for item in range(len(out)):
        device.arrays.matmul(x[item % len(x)], y[item % len(y)], out=out[item])


KERNELS = {**product_kernels(_multiply), "matrix_product": matrix_product}
