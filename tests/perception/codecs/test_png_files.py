"""Decoding a PNG's filtered lines, and dropping and testing their alpha, against Pillow."""

import hashlib
import io
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image

from gtpipe.perception.codecs import decoders
from gtpipe.perception.codecs.png_files import RGBA, are_opaque, as_rgb_png, png_file, rgba_lines
from gtpipe.perception.codecs.png_pixels import rgba_pixels
from gtpipe.perception.io.source_files import Damage

LARGE = 259, 263


def png_of(lines):
    return png_file(len(lines), lines.shape[1] // 4, RGBA, zlib.compress(lines.tobytes(), 1))


def random_lines(size, changes, seed=0):
    """Filtered lines with every filter, in which that share of the bytes is not 0."""
    rng, shape = np.random.default_rng(seed), (size[0], 1 + 4 * size[1])
    lines = rng.integers(0, 256, shape, np.uint8) * (rng.random(shape) < changes)
    lines[:, 0] = rng.integers(0, 5, size[0])
    return lines


def by_pillow(content):
    return np.asarray(Image.open(io.BytesIO(content)))


@pytest.mark.parametrize("changes", [1, 0.1, 0.002])
@pytest.mark.parametrize("size", [(1, 1), (40, 1), (3, 32), (50, 33), LARGE])
def test_png_lines_of_every_filter_give_pillows_pixels(size, changes):
    for seed in range(5):
        content = png_of(random_lines(size, changes, seed))
        np.testing.assert_array_equal(by_pillow(as_rgb_png(content, *size)), by_pillow(content)[..., :3])
        np.testing.assert_array_equal(rgba_pixels(content, *size), by_pillow(content))


def test_opacity_is_seen_in_lines_of_every_filter():
    for top, below in np.ndindex(5, 5):
        # Pillow shows which byte makes each pixel opaque.
        lines = np.zeros((2, 13), np.uint8)
        lines[:, 0] = top, below
        for y, x in np.ndindex(2, 3):
            lines[y, 4 + 4 * x] = 255 - by_pillow(png_of(lines))[y, x, 3]
        assert are_opaque(rgba_lines(png_of(lines), 2, 3))
        for y, x in np.ndindex(2, 3):
            changed = lines.copy()
            changed[y, 4 + 4 * x] ^= 1
            assert not are_opaque(rgba_lines(png_of(changed), 2, 3))


@pytest.mark.parametrize("fault", ["cut off", "flipped bit", "too few lines", "unknown filter", "wrong adler"])
def test_a_large_damaged_png_is_refused(tmp_path, fault):
    lines = random_lines(LARGE, 0.1)
    if fault == "unknown filter":
        lines[100, 0] = 5
    stream = bytearray(zlib.compress(lines[: -1 if fault == "too few lines" else None].tobytes(), 1))
    if fault == "wrong adler":
        stream[-1] ^= 1
    content = bytearray(png_file(*LARGE, RGBA, bytes(stream)))
    if fault == "flipped bit":
        content[5000] ^= 1
    (file := tmp_path / "a.png").write_bytes(content[: 5000 if fault == "cut off" else None])
    assert as_rgb_png(file.read_bytes(), *LARGE) is None
    with pytest.raises(Damage, match="the PNG is cut off or damaged"):
        decoders.decode_colors(file, LARGE)


def test_dropping_alpha_gives_the_same_bytes_in_another_process_and_loads_no_numba(tmp_path):
    (file := tmp_path / "a.png").write_bytes(png_of(random_lines(LARGE, 0.3)))
    code = f"""
import hashlib, pathlib, sys
from gtpipe.perception.codecs import decoders, png_files
file = pathlib.Path(sys.argv[1])
assert not decoders.is_opaque(file, {LARGE})
print(hashlib.sha256(png_files.as_rgb_png(file.read_bytes(), *{LARGE})).hexdigest(), "numba" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", code, file], text=True).split()
    assert printed == [hashlib.sha256(as_rgb_png(file.read_bytes(), *LARGE)).hexdigest(), "False"]
