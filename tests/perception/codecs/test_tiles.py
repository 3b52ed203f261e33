"""The tile codec's kernels against their twin in NumPy. They work on addresses, and must trust nothing in a cell."""

import ctypes
import mmap
import subprocess
import sys

import numpy as np
import pytest
import tile_twin
import xxhash

from gtpipe.perception.codecs import tiles
from gtpipe.perception.codecs.packing import as_bytes, grid_of, tile_packing
from gtpipe.perception.codecs.tile_format import Grid

# Each form of pixel compiles two kernels. Between them, these have every size of element and every number of channels.
FORMS = [("u1", 1), ("u1", 3), ("u1", 4), ("u2", 2), ("u4", 1), ("u4", 3)]


def grid_for(image):
    return Grid(*image.shape, image.itemsize)


def pictures(dtype, channels):
    """Images from flat to noise, whose edges cut tiles, blocks and groups."""
    random, top = np.random.default_rng(0), np.iinfo(dtype).max
    for height, width in (1, 1), (32, 256), (33, 257), (5, 63), (70, 320), (31, 517):
        shape = height, width, channels
        noise = random.integers(0, top, shape, dtype, endpoint=True)
        yield noise
        yield noise << random.integers(1, 8 * noise.itemsize).astype(dtype)
        yield (noise % 5).cumsum(0, dtype).cumsum(1, dtype)
        yield (noise * (random.random(shape) < 0.002)).cumsum(1, dtype)
        yield np.full(shape, random.choice([0, top, top // 2 + 1]), dtype)


def fenced(size):
    """Return bytes that end at a page which cannot be touched, where the system has such pages."""
    room = size + -size % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), np.uint8)
    if sys.platform != "win32":
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory[room:].ctypes.data), mmap.PAGESIZE, 0) == 0
    return memory[room - size : room]


def decoded(cell, checksum, grid):
    """Return the bytes, or None if the cell is refused."""
    stored, room = fenced(len(cell)), fenced(64 + grid.size)
    stored[:], room[:] = cell, 0xA5
    is_sound = tiles.decode(stored, checksum, grid, room[64:])
    assert (room[:64] == 0xA5).all()
    return room[64:].tobytes() if is_sound else None


def with_right_checksums(cell, grid):
    for entry in cell[: grid.tiles * 16].view(tile_twin.ENTRY):
        entry["checksum"] = xxhash.xxh64_intdigest(cell[entry["start"] :][: entry["length"]].tobytes())
    return xxhash.xxh64_intdigest(cell[: grid.table_size].tobytes())


@pytest.mark.parametrize(("dtype", "channels"), FORMS)
def test_it_writes_the_twins_bytes_and_reads_them_back(dtype, channels):
    for image in pictures(dtype, channels):
        grid, data = grid_for(image), fenced(image.nbytes)
        data[:] = as_bytes(image)
        (cell, checksum), (expected, expected_checksum) = tiles.encode(data, grid), tile_twin.encode(image)
        assert (cell.tobytes(), checksum) == (expected.tobytes(), expected_checksum)
        assert grid.least_cell_size <= len(cell) <= grid.most_cell_size
        assert decoded(cell, checksum, grid) == image.tobytes()


@pytest.mark.parametrize(("dtype", "channels"), [("u1", 3), ("u4", 1)])
def test_a_forged_cell_with_right_checksums_is_read_or_refused_as_the_twin_does(dtype, channels):
    random, outcomes = np.random.default_rng(1), []
    for image in list(pictures(dtype, channels))[:20]:
        grid = grid_for(image)
        sound, _ = tiles.encode(as_bytes(image), grid)
        for _ in range(20):
            cell = sound.copy()
            entry = cell[: grid.tiles * 16].view(tile_twin.ENTRY)[random.integers(grid.tiles)]
            # Most of what can mislead a decoder is near a tile's start.
            near = entry["start"] + (entry["length"] * random.random(2) ** 4).astype(int)
            match random.integers(5):
                case 0:
                    cell[near[0]] = random.integers(256)
                case 1:
                    cell[near] = cell[near[::-1]]
                case 2:
                    cell[near[0] : near[0] + random.integers(300)] = random.choice([0, 1, 8, 9, 255])
                case 3:
                    entry[random.choice(["start", "length"])] = random.choice([0, 1, 32, 64, len(cell), 2**32 - 32])
                case 4:
                    cell = cell[: random.integers(grid.table_size, len(cell)) & -32]
                    last = cell[: grid.tiles * 16].view(tile_twin.ENTRY)[-1]
                    last["length"] = max(len(cell) - int(last["start"]), 0)
            checksum = with_right_checksums(cell, grid)
            try:
                expected = tile_twin.decode(cell, image.shape, dtype).tobytes()
            except tile_twin.DamagedError:
                expected = None
            assert decoded(cell, checksum, grid) == expected
            outcomes.append("refused" if expected is None else expected == image.tobytes())
    assert min(map(outcomes.count, ("refused", False))) > 20


def test_every_byte_is_checked():
    image = np.random.default_rng(0).integers(0, 3, (33, 9, 3), "u1")
    grid = grid_for(image)
    cell, checksum = tiles.encode(as_bytes(image), grid)
    for at in range(len(cell)):
        cell[at] ^= 1 << at % 8
        assert decoded(cell, checksum, grid) is None
        cell[at] ^= 1 << at % 8


def test_cells_that_lie_end_to_end_get_their_checksums():
    images = list(pictures("u1", 3))[10:15]
    cells, checksums = zip(*map(tile_twin.encode, images), strict=True)
    stored, bounds, grid = np.concatenate(cells), np.cumsum([0, *map(len, cells)]), grid_for(images[0])
    for start in bounds[:-1]:
        stored[start:][: grid.tiles * 16].view(tile_twin.ENTRY)["checksum"] = 0
    assert tiles.add_checksums(stored, bounds, grid) == list(checksums)
    assert stored.tobytes() == b"".join(cells)


@pytest.mark.parametrize(
    ("shape", "itemsize", "dims", "grid"),
    [
        ((48, 64, 3), 1, ("height", "width", "channel"), (48, 64, 3, 1)),
        ((3, 48, 64), 4, ("channel", "height", "width"), (144, 64, 1, 4)),
        ((48, 64), 4, (), (48, 64, 1, 4)),
        ((5, 48, 64, 2), 2, (), (240, 64, 2, 2)),
        ((48, 64, 5), 1, ("height", "width", "channel"), None),
        ((48, 64), 8, (), None),
        ((32, 32), 1, (), None),
        ((9000, 3), 4, (), None),
        ((90000,), 4, (), None),
    ],
)
def test_which_tensors_are_tiled(shape, itemsize, dims, grid):
    packing = tile_packing(shape, itemsize, dims)
    assert (packing and grid_of(packing, np.prod(shape) * itemsize, itemsize)) == grid


def test_it_loads_while_another_thread_is_loading_numba():
    script = """
import concurrent.futures, sys, time
import gtpipe.perception.store
assert "numba" not in sys.modules
loading = concurrent.futures.ThreadPoolExecutor().submit(__import__, "numba")
while "numba" not in sys.modules:
    time.sleep(0.001)
import gtpipe.perception.codecs.tiles
loading.result()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
