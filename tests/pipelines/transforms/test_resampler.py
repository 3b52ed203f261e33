import numpy as np
import pytest
from stepping import run, step

import gtpipe
from gtpipe.errors import DataError
from gtpipe.perception.store.packed_column import PackedColumn

KINDS = {"rgb": "rgb", "depth": "depth"}


@pytest.fixture(scope="module")
def frames():
    """Noise, of several tiles each way."""
    rng = np.random.default_rng(0)
    return [
        {"rgb": rng.integers(256, size=(100, 800, 3), dtype=np.uint8), "depth": rng.random((100, 800), np.float32)}
        for _ in range(8)
    ]


@pytest.fixture(scope="module")
def wide(frames, tmp_path_factory):
    return gtpipe.write(tmp_path_factory.mktemp("wide") / "data", frames, kinds=KINDS).destination


@pytest.mark.parametrize(
    "steps",
    [
        [step("random_crop", width=255, height=31), step("random_flip")],
        [step("crop", x=257, y=33, width=254, height=30), step("resize", width=40, height=8, antialias=True)],
        [step("random_affine", width=64, height=32, angle=180, scale=[0.5, 2], shift=1)],
    ],
)
def test_a_crop_decodes_every_tile_that_it_samples(wide, backend, steps, monkeypatch):
    from_tiles = run(wide, *steps, backend=backend)
    monkeypatch.setattr(PackedColumn, "cropped", lambda self, bounds: self)
    from_whole = run(wide, *steps, backend=backend)
    for ours, expected in zip(from_tiles, from_whole, strict=True):
        for name in KINDS:
            np.testing.assert_array_equal(ours[name], expected[name])


def test_a_crop_asks_for_little_more_than_its_window(wide, frames, monkeypatch):
    asked = []
    monkeypatch.setattr(PackedColumn, "cropped", lambda self, bounds: asked.append(bounds) or self)
    rows = run(wide, step("crop", x=300, y=40, width=50, height=20), columns="rgb")
    np.testing.assert_array_equal(rows[0]["rgb"], frames[0]["rgb"][40:60, 300:350])
    np.testing.assert_allclose(np.unique(np.concatenate(asked), axis=0), [[40, 60, 300, 350]], atol=3)


def test_coordinates_too_far_to_compute_are_an_error(wide):
    tiny = step("affine", scale=0.001, x=1e6)
    with pytest.raises(DataError, match="over a billion pixels"):
        run(wide, tiny, tiny, columns="depth")
