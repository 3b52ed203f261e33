"""The channels' mean and deviation that `info` gives."""

import tomllib

import numpy as np
import pytest
from typer.testing import CliRunner

import gtpipe
from gtpipe.cli.commands import app
from gtpipe.errors import DataError, UsageError


def test_they_are_numpys_over_all_pixels_of_images_of_any_size(tmp_path):
    rng = np.random.default_rng(0)
    images = [rng.integers(0, (256, 90, 10 + 6 * at), (3 + at, 50 - at, 3)).astype(np.uint8) for at in range(40)]
    rows = [*({"rgb": each, "depth": np.ones(each.shape[:2], np.float32)} for each in images), {"rgb": None}]
    data = gtpipe.open(gtpipe.write(tmp_path / "data", rows, kinds={"rgb": "rgb", "depth": "depth"}).destination)
    for chosen in (slice(None), slice(5, 9)):
        pixels = np.concatenate([each.reshape(-1, 3) for each in images[chosen]]) / 255
        expected = {"mean": pytest.approx(pixels.mean(0), abs=1e-6), "std": pytest.approx(pixels.std(0), abs=1e-6)}
        assert gtpipe.info(data[chosen], channels=True)["channels"] == {"rgb": expected}
    assert "channels" not in gtpipe.info(data)


def test_what_the_command_prints_makes_normalize_give_0_and_1(stored, tmp_path):
    printed = CliRunner().invoke(app, ["info", str(stored), "--channels"]).stdout
    settings = tomllib.loads(printed.partition("The channels of rgb:\n")[2])
    pipeline = {"keep": "rgb", "step": [{"use": "normalize", **settings}]}
    result = gtpipe.process(stored, tmp_path / "normalized", pipeline).destination
    values = np.array([row["rgb"] for row in gtpipe.open(result)], float)
    assert values.mean((0, 2, 3)) == pytest.approx([0] * 3, abs=1e-4)
    assert values.std((0, 2, 3)) == pytest.approx([1] * 3, abs=1e-4)
    found = gtpipe.info(result, channels=True)["channels"]["rgb"]
    assert [*found["mean"], *found["std"]] == pytest.approx([0, 0, 0, 1, 1, 1], abs=1e-4)


def test_a_source_without_an_image_and_one_with_nan_are_refused(tmp_path):
    rows = [{"x": np.full((2, 2, 3), np.nan, np.float32)}]
    with pytest.raises(UsageError, match="needs an image"):
        gtpipe.info(gtpipe.write(tmp_path / "plain", rows).destination, channels=True)
    with pytest.raises(DataError, match="not finite"):
        gtpipe.info(gtpipe.write(tmp_path / "nan", rows, kinds={"x": "image"}).destination, channels=True)
