"""The CUDA kernels of the tile codec, against its NumPy twin.

To have every access checked too: compute-sanitizer --error-exitcode 1 python -m pytest <this file>
"""

import itertools

import numpy as np
import pytest
import tile_twin
from nvrtc_device import compile_cuda

from gtpipe.perception.codecs.tile_format import Grid
from gtpipe.pipelines.backends.cuda import tile_kernels
from gtpipe.sentis.gpu.runtime import cupy

PIXELS = list(itertools.product(["u1", "u2", "u4"], [1, 2, 3, 4]))
UNTOUCHED = 0x5A


def on_gpu(values):
    """A copy in an allocation of exactly its size, so that a sanitizer sees the first byte past it."""
    cuda = cupy().cuda
    array = cupy().ndarray(values.shape, values.dtype, cuda.MemoryPointer(cuda.Memory(values.nbytes), 0))
    array.set(np.ascontiguousarray(values))
    return array


def images_of(random, shape, dtype):
    """Noise, a gentle slope with low bits of 0, flat patches, and zeros."""
    noise = random.integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    slope = (random.integers(-1, 3, shape).cumsum(0).cumsum(1) << 3).astype(dtype)
    patches = noise[np.arange(shape[0]) // 11][:, np.arange(shape[1]) // 37]
    return np.stack([noise, slope, patches, np.zeros(shape, dtype)])


def decoded(cells, shape, dtype, bounds=None):
    """Return the images, and which cells were found damaged."""
    grid, sent = Grid(*shape, np.dtype(dtype).itemsize), list(map(on_gpu, cells))
    bounds = bounds or (0, grid.height, 0, grid.width)
    jobs = on_gpu(np.array([(cell.data.ptr, len(cell), row, *bounds, 0, 0) for row, cell in enumerate(sent)]))
    images, flags = on_gpu(np.full((len(cells), *shape), UNTOUCHED, dtype)), on_gpu(np.zeros((len(cells), 2), "i4"))
    tile_kernels.decode(images, 0, grid, 0, jobs.data.ptr, flags.data.ptr, len(cells))
    return images.get(), flags.get()[:, tile_kernels.DAMAGED].astype(bool)


@pytest.mark.parametrize("kernel", [tile_kernels.DECODER, tile_kernels.ENCODER], ids=["decoder", "encoder"])
def test_the_kernels_compile(kernel):
    compile_cuda(tile_kernels.source_for(kernel, Grid(32, 32, 3, 1)))


@pytest.mark.parametrize(("dtype", "channels"), PIXELS)
def test_the_gpu_reads_and_writes_the_twins_bytes(gpu, dtype, channels):
    random = np.random.default_rng(0)
    for size in (1, 1), (32, 256), (33, 261), (17, 532):
        images = images_of(random, (*size, channels), dtype)
        grid, cells = Grid(*size, channels, images.itemsize), [tile_twin.encode(each)[0].copy() for each in images]
        found, is_damaged = decoded(cells, images.shape[1:], dtype)
        assert np.array_equal(found, images) and not is_damaged.any()

        tables = np.stack([cell[: 16 * grid.tiles].view(tile_twin.ENTRY) for cell in cells])
        values, lengths = on_gpu(images), on_gpu(np.zeros(tables.shape, np.int64))
        tile_kernels.measure(values, grid, lengths.data.ptr)
        assert np.array_equal(lengths.get(), tables["length"])
        *firsts, total = np.cumsum([0, *map(len, cells)])
        starts, out = on_gpu(tables["start"] + np.array(firsts)[:, None]), on_gpu(np.full(total, UNTOUCHED, np.uint8))
        tile_kernels.encode(values, grid, starts.data.ptr, out)
        for cell in cells:
            cell[: 16 * grid.tiles].view(tile_twin.ENTRY)["checksum"] = 0
        assert np.array_equal(out.get(), np.concatenate(cells))


def test_the_gpu_decodes_only_the_tiles_that_a_crop_needs(gpu):
    image = images_of(np.random.default_rng(0), (100, 800, 3), "u1")[1]
    (found,), _ = decoded([tile_twin.encode(image)[0]], image.shape, "u1", (32, 65, 511, 768))
    expected = np.full_like(image, UNTOUCHED)
    expected[32:96, 256:768] = image[32:96, 256:768]
    assert np.array_equal(found, expected)


def forged(random, cell, tiles):
    cell = cell.copy()
    table = cell[: 16 * tiles].view(tile_twin.ENTRY)
    tile = random.integers(tiles)
    start, length, _ = table[tile].tolist()
    match random.integers(6):
        case 0:
            extremes = [0, 1, 32, start + 32, length - 32, length + 32, len(cell) - 32, len(cell), 2**31, 2**32 - 32]
            table[random.choice(["start", "length"])][tile] = random.choice(extremes)
        case 1:
            return cell[: random.integers(16 * tiles, len(cell))]
        case 2:  # every width is as large as it may be, or larger
            cell[start + 1 : start + length] = random.choice([8, 9, 255])
        case 3:
            cell[start : start + length] = random.integers(0, random.choice([2, 9, 256]), length)
        case 4:  # the shift or a width
            cell[start + random.integers(min(length, random.choice([1, 20, 300])))] = random.integers(40)
        case 5:
            cell[start + random.integers(length)] ^= 1 << random.integers(8)
    return cell


@pytest.mark.parametrize(("dtype", "channels"), [("u1", 1), ("u1", 3), ("u2", 2), ("u4", 1), ("u4", 3)])
def test_the_gpu_refuses_the_forged_cells_that_the_twin_refuses(gpu, dtype, channels):
    random, shape = np.random.default_rng(1), (20, 270, channels)
    sound = [tile_twin.encode(image)[0] for image in images_of(random, shape, dtype)]
    cells = [forged(random, cell, 2) for cell in sound * 60]
    images, is_damaged = decoded(cells, shape, dtype)
    assert 0 < is_damaged.sum() < len(cells)
    for cell, image, is_refused in zip(cells, images, is_damaged, strict=True):
        if is_refused:
            with pytest.raises(tile_twin.DamagedError):
                tile_twin.decode(cell, shape, dtype)
        else:
            assert np.array_equal(image, tile_twin.decode(cell, shape, dtype))
