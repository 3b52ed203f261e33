"""Traced functions that use operators, the camera and single values."""

import functools

import numpy as np
import pytest
from law_backend import on_references  # noqa: F401
from law_sources import written
from stepping import run, step, unprojected

import gtpipe
from gtpipe.errors import DataError, PipelineError


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return written(tmp_path_factory.mktemp("traced") / "data")


@pytest.fixture(scope="module")
def values(tmp_path_factory):
    rows = [
        {"rgb": np.full((4, 6, 3), 100, np.uint8), "gain": gain, "night": night, "count": count, "note": "a"}
        for gain, night, count in [(0.5, True, 3), (2.0, False, 4), (None, True, 2**40)]
    ]
    return gtpipe.write(tmp_path_factory.mktemp("values") / "data", rows).destination


def lateral(ops, depth, camera):
    u = ops.cum_sum(np.ones_like(depth), 1) - 0.5
    return (u - camera["cx"]) / camera.fx * depth, camera["K"], camera.rotation


def test_a_function_gets_the_camera_as_the_steps_before_it_left_it(scenes):
    steps = step("random_crop", width=40, height=30), step(lateral, input=["depth", "camera"], output=["x", "K", "q"])
    for row in run(scenes, *steps):
        fx, fy, cx, cy = (row["camera"][name] for name in ("fx", "fy", "cx", "cy"))
        np.testing.assert_allclose(row["x"], unprojected(row)[..., 0], atol=1e-5)
        np.testing.assert_allclose(row["K"], [[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
        np.testing.assert_allclose(row["q"], row["camera"]["rotation"])


def test_single_values_enter_functions_and_ops_and_a_null_stays_unknown(values):
    lit = step(lambda ops, gain, rgb, night: np.where(~night, rgb * gain, rgb), input=["gain", "rgb", "night"])
    scaled = step("ops.mul", a="rgb", b="sequence", output="scaled")
    rows = run(values, scaled, lit, step("normalize"), columns=["rgb", "scaled"])
    assert [row["scaled"].max() for row in rows] == [0, 100, 200]
    assert [row["rgb"].max() for row in rows[:2]] == pytest.approx([100 / 255, 200 / 255]) and rows[2]["rgb"] is None


def test_what_cannot_be_traced_is_refused(values, scenes):
    with pytest.raises(DataError, match="'count' is 1099511627776, which is past the 32 bits"):
        run(values, step(lambda ops, count: count + 1, input="count", output="next"))
    with pytest.raises(PipelineError, match="If it is written for arrays, set numpy = true"):
        run(values, step(lambda rgb: rgb, input="rgb"))
    with pytest.raises(PipelineError, match=r"'note' holds text records.*numpy = true"):
        run(values, step(lambda ops, note: note, input="note", output="next"))
    with pytest.raises(PipelineError, match=r"test_traced_steps.py, line \d+: A traced camera has no 'f_x'.*'fx'"):
        run(scenes, step(lambda ops, camera: camera["f_x"], input="camera", output="f"))


def test_a_decorator_may_take_a_setting_that_its_function_lacks(values):
    @functools.wraps(lambda ops, rgb: rgb)
    def brighter(ops, rgb, gain):
        return rgb * gain

    assert run(values, step(brighter, input="rgb", gain=2))[0]["rgb"].max() == 200


def test_lengths_as_integers_come_from_sizes(scenes):
    with pytest.raises(PipelineError, match="`sizes` has its lengths as integers"):
        run(scenes, step(lambda ops, depth: depth * np.arange(depth.shape[1]), input="depth"))
    ramp = step(lambda ops, depth: depth * np.arange(depth.sizes[1]), input="depth", output="ramp")
    for row in run(scenes, ramp):
        np.testing.assert_allclose(row["ramp"], row["depth"] * np.arange(row["depth"].shape[1]))


def test_a_camera_that_lacks_a_number_is_an_error_only_if_that_is_used(tmp_path):
    camera = {"width": 6, "height": 4, "projection": "opencv", "distortion": [0.5, 0.25, 0, 0, 1]}
    source = gtpipe.write(tmp_path / "data", [{"camera": camera}], kinds={"camera": "camera"})
    area = step(lambda ops, camera: camera.width * camera.height, input="camera", output="area")
    assert run(source.destination, area)[0]["area"] == 24
    lens = step(lambda ops, camera: camera.distortion, input="camera", output="lens")
    assert run(source.destination, lens)[0]["lens"].tolist() == [0.5, 0.25, 0, 0, 1, 0, 0, 0]
    with pytest.raises(DataError, match="does not state its fx"):
        run(source.destination, step(lambda ops, camera: camera.K, input="camera", output="K"))


@pytest.mark.parametrize(
    ("name", "function", "kind"),
    [
        ("depth", lambda x: np.where(x > 2, x * 2, 0), "depth"),
        ("depth", lambda x: 1 / x.clip(1, None), "map"),
        ("instance", lambda x: x * (x % 2 == 1), "instance"),
        ("rgb", lambda x: (x / x.max()) ** 2.2, "rgb"),
        ("rgb", lambda x: x[..., 0] / 2 + x.mean(-1) / 2, "image"),
    ],
)
def test_operators_show_that_pixels_stay_and_what_they_mean(scenes, name, function, kind):
    steps = step(lambda ops, x: function(x), input=name), step("flip")
    assert gtpipe.batches(scenes, list(steps)).schema[name].kind.name == kind
    for before, after in zip(run(scenes), run(scenes, *steps), strict=True):
        np.testing.assert_allclose(after[name], function(before[name])[:, ::-1], rtol=1e-5)


@pytest.mark.parametrize("function", [lambda ops, x: x[:, ::-1], lambda ops, x: x[2:], lambda ops, x: np.flip(x, 0)])
def test_an_index_that_moves_pixels_leaves_the_labels_behind(scenes, function):
    with pytest.raises(PipelineError, match="may move the pixels of 'rgb'"):
        run(scenes, step(function, input="rgb"))


def test_each_random_op_of_a_function_draws_its_own(scenes):
    def draws(ops):
        return ops.random_uniform([], 0, 1, None), ops.random_uniform([], 0, 1, None)

    assert len({float(row[name]) for row in run(scenes, step(draws, output=["a", "b"])) for name in "ab"}) == 6


def test_random_ops_draw_in_the_order_of_their_calls_whatever_is_returned(scenes):
    def draws(ops, wanted):
        drawn = [ops.random_uniform([], 0, 1, None) for _ in range(3)]
        return [drawn[at] for at in wanted]

    def results(*wanted):
        names = [f"draw{at}" for at in wanted]
        rows = run(scenes, step(draws, output=names, wanted=wanted), columns=names)
        return [float(row["draw2"]) for row in rows]

    assert results(0, 1, 2) == results(2, 1, 0) == results(2)


def test_a_lens_that_distorts_gives_its_focal_length_only_with_its_distortion(tmp_path):
    camera = {"width": 6, "height": 4, "fx": 8.0, "projection": "opencv", "distortion": [0.5, 0, 0, 0, 0]}
    source = gtpipe.write(tmp_path / "data", [{"camera": camera}], kinds={"camera": "camera"}).destination
    both = step(lambda ops, camera: camera.fx * camera.distortion[0], input="camera", output="x")
    assert run(source, both)[0]["x"] == 4
    with pytest.raises(DataError, match="has lens distortion"):
        run(source, step(lambda ops, camera: camera.fx, input="camera", output="x"))
