"""Tensors from image files, whose decoding reuses one buffer in each thread."""

import imagecodecs
import numpy as np
import pytest

from gtpipe.perception.codecs import image_tensors

SIZE = 5, 7


def png(path, pixels):
    path.write_bytes(imagecodecs.png_encode(pixels))
    return path


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_an_image_and_its_alpha_stay_right_while_other_files_are_decoded(tmp_path, order):
    pixels, other = np.random.default_rng(0).integers(0, 256, (2, *SIZE, 4), np.uint8)
    tensors, arrays = image_tensors.rgb_and_alpha(png(tmp_path / "a.png", pixels), SIZE), {}
    for part in order:
        arrays[part] = tensors[part].read()
        assert np.array_equal(image_tensors.rgba(png(tmp_path / "b.png", other), SIZE).read(), other)
    assert np.array_equal(arrays[0], pixels[..., :3]) and np.array_equal(arrays[1], pixels[..., 3])


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("is_wide", [False, True])
def test_every_form_of_png_fits_the_buffer(tmp_path, channels, is_wide):
    pixels = np.random.default_rng(0).integers(0, 256, (*SIZE, channels), np.uint8)
    path = png(tmp_path / "a.png", pixels.astype(np.uint16) * 0x101 if is_wide else pixels)
    expected = pixels[..., :3] if channels > 2 else pixels[..., [0, 0, 0]]
    assert np.array_equal(image_tensors.rgb(path, SIZE).read(), expected)
