"""What the result of an op or a function means, where it lies, and what it puts out of date."""

import math
import random

import numpy as np
import pytest
from PIL import Image
from small_runs import write_solo
from stepping import run, step

import gtpipe
from gtpipe.errors import DataError, PipelineError
from gtpipe.perception.model.image_values import full_scale, is_colorized
from gtpipe.sentis import TensorFloat

MIRROR = {"starts": [-1], "ends": [-99999], "axes": [1], "steps": [-1]}
BOX_BLUR = np.full((3, 1, 3, 3), 1 / 9)
CONV = {"groups": 3, "stride": [1, 1], "pad": [1] * 4, "dilation": [1, 1], "fused_activation": "none"}
NEAR = step("ops.clip", input="depth", min=0, max=1)
TO_UNIT = step("ops.div", input="rgb", b=255)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_solo(tmp_path_factory.mktemp("small") / "run", ["boxes", "instance", "semantic", "depth"], sequences=2)


def schema_after(source, *steps, keep=None):
    return gtpipe.batches(source, {"keep": keep, "step": steps}).schema


@pytest.mark.parametrize("name", ["rgb", "depth", "range", "normal", "position"])
def test_a_clip_to_infinity_changes_no_declaration(stored, name):
    clip = step("ops.clip", input=name, min=-math.inf, max=math.inf)
    assert dict(schema_after(stored, clip)) == dict(gtpipe.open(stored).schema)


def test_clipped_points_still_turn_with_a_flip(small, backend):
    steps = step("points"), step("ops.clip", input="points", min=-100, max=100), step("flip")
    for before, after in zip(run(small, step("points")), run(small, *steps, backend=backend), strict=True):
        assert np.ptp(before["points"][..., 0]) > 1
        np.testing.assert_allclose(after["points"], before["points"][:, ::-1] * [-1, 1, 1], atol=1e-6)


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (NEAR, "depth"),
        (step("ops.mul", input="depth", b=1.02), "depth"),
        (step("ops.where", c="instance", a="depth", b=0, output="depth"), "depth"),
        (step("ops.max_pool", input="depth", pool=[3, 3], stride=[1, 1], pad=[1] * 4), "depth"),
        (step("ops.mul", input="depth", b=1000), "map"),
        (step("ops.log", input="depth"), "map"),
        (step("ops.greater", input="depth", b=2), "map"),
        (step("ops.where", c="instance", a="semantic", b=0, output="semantic"), "semantic"),
        (step("ops.add", input="semantic", b=1), "map"),
        (step("ops.mul", input="position", b=[1, -1, 1]), "map"),
        (step("ops.neg", input="normal"), "map"),
        (step("ops.mul", input="rgb", b=0.9), "rgb"),
        (step("ops.transpose", input="rgb", permutations=[2, 0, 1]), "rgb"),
        (step("ops.reduce_mean", input="rgb", axes=[2], keepdim=False), "image"),
        (step("ops.sub", input="rgb", b=128), "image"),
    ],
)
def test_a_replaced_column_keeps_its_declaration_where_that_holds(stored, change, kind):
    name = change.get("output") or change["input"]
    old, new = gtpipe.open(stored).schema[name], schema_after(stored, change)[name]
    assert new.kind.name == kind
    expected = (old.units, old.encoding, old.labels) if new.kind == old.kind else (None, None, {})
    assert (new.units, new.encoding, new.labels) == expected


def test_a_plain_tensor_keeps_its_units_and_its_objects(small):
    made = step("disparity", baseline=0.1), step("instance_masks", count=4)
    changes = step("ops.clip", input="disparity", min=0, max=2), step("ops.mul", input="masks", b=0.9, output="soft")
    schema = schema_after(small, *made, *changes)
    assert (schema["disparity"].units, schema["soft"].objects) == ("px", "boxes2d")


def test_parts_of_vectors_cannot_be_mirrored(stored):
    with pytest.raises(PipelineError, match="cannot move 'position'"):
        schema_after(stored, step("ops.mul", input="position", b=1000), step("flip"))


def test_clipped_depth_is_what_later_steps_and_exports_use(stored, tmp_path):
    steps = [step("planar_depth"), NEAR]
    for row in run(stored, *steps, step("planar_depth", output="again"), columns=["again"]):
        assert row["again"].max() == 1
    gtpipe.process(stored, tmp_path / "out", steps, to="images", backend="cpu")
    files = [file for file in (tmp_path / "out").rglob("*.png") if "depth" in str(file.relative_to(tmp_path))]
    assert [np.asarray(Image.open(file)).max() for file in files] == [1000] * 8


def test_what_is_outdated_stays_so_through_renaming_and_dropping(stored):
    schema = schema_after(stored, step("colorize", input="depth"), NEAR, step("rename", input="depth", output="z"))
    stale = {name: column.superseded_by for name, column in schema.items() if column.superseded_by}
    assert stale == {"range": "z", "position": "z", "depth_color": "z"}
    assert schema["depth_color"].derived_from == "z"
    with pytest.raises(PipelineError, match="'range' is out of date"):
        schema_after(stored, NEAR, step("disparity"), step("drop", input="depth"), step("points"))


def test_a_cloud_after_depth_noise_is_the_noisy_one(stored, tmp_path):
    def vertices(name, steps):
        gtpipe.process(stored, tmp_path / name, steps, to="ply", backend="cpu")
        header = min((tmp_path / name).rglob("*.ply")).read_bytes().partition(b"end_header")[0]
        return int(header.partition(b"element vertex ")[2].split()[0])

    holes = step("depth_noise", dropout=0.5, edge_dropout=0.5)
    assert vertices("noisy", [holes]) / vertices("clean", []) == pytest.approx(0.5, abs=0.02)


def mirrored(ops, rgb):
    return ops.slice(rgb, **MIRROR)


def blurred(ops, rgb):
    """Along the width, in a way that no rule of the graph follows."""
    wide = ops.pad(rgb, [0, 1, 0, 0, 1, 0], "edge")
    return ops.mean([ops.slice(wide, [start], [end], [1]) for start, end in ((0, -2), (1, -1), (2, 99999))])


@pytest.mark.parametrize(
    "move",
    [
        step("ops.slice", input="rgb", **MIRROR),
        step("ops.slice", input="instance", **MIRROR),
        step("ops.transpose", input="rgb", permutations=[1, 0, 2]),
        step("ops.pad", input="rgb", pad=[0, 4, 0, 0, -4, 0]),
        step("ops.resize", input="rgb", scale=[0.5, 0.5, 1], interpolation_mode="nearest", kind="rgb"),
        step("ops.conv", input="rgb", k=BOX_BLUR * [2, 1, 0], **CONV),
        step(mirrored, input="rgb", output="image", kind="image"),
        step(blurred, input="rgb"),
    ],
)
def test_moving_pixels_is_refused_while_labels_are_kept_or_used(small, move):
    name = move.get("output") or move["input"]
    assert name in schema_after(small, move, keep=[name])
    for steps, keep in ([move], None), ([move], [name, "boxes2d"]), ([move, step("points")], ["points"]):
        with pytest.raises(PipelineError, match=r"Step 1 .* may move the pixels.*aligned = true"):
            schema_after(small, *steps, keep=keep)


def test_a_moved_copy_may_be_kept_beside_the_image_but_not_in_its_place(small):
    copy = step(mirrored, input="rgb", output="image")
    assert schema_after(small, copy, step("ops.mul", input="image", b=2))["image"].kind.name == "tensor"
    with pytest.raises(PipelineError, match="'boxes2d' is kept, but step 1"):
        schema_after(small, copy, keep=["image", "boxes2d"])
    with pytest.raises(PipelineError, match="may move the pixels of 'image'"):
        schema_after(small, copy, step("ops.copy", input="image", kind="image"))


@pytest.mark.parametrize(
    "change",
    [
        step("ops.slice", input="rgb", **MIRROR | {"axes": [2]}),
        step("ops.gather", input="rgb", indices=[2, 1, 0], axis=2),
        step("ops.reduce_max", input="rgb", axes=[-1], keepdim=True),
        step("ops.transpose", input="rgb", permutations=[2, 0, 1]),
        step("ops.mat_mul", input="rgb", y=np.eye(3)),
        step("ops.conv", input="rgb", k=BOX_BLUR, **CONV),
        step(blurred, input="rgb", aligned=True),
    ],
)
def test_pixels_that_stay_in_place_keep_their_labels_and_their_scale(small, change):
    schema = schema_after(small, change, step("resize", width=32, height=16))
    sizes = dict(zip(schema["rgb"].dims, schema["rgb"].shape, strict=True))
    assert (sizes["width"], sizes["height"], full_scale(schema["rgb"])) == (32, 16, 255)


def test_aligned_is_not_believed_of_another_size(small, sample):
    half = step("ops.slice", input="rgb", starts=[0], ends=[24], aligned=True)
    with pytest.raises(PipelineError, match="size is not that of 'rgb'"):
        schema_after(small, half)
    with pytest.raises(DataError, match="size is not that of 'rgb'"):
        run(gtpipe.open([small, sample]), half, columns="rgb")


def gamma(ops, rgb):
    return ops.pow(ops.div(rgb, 255.0), ops.constant_of_shape([], 2.0))


@pytest.mark.parametrize(("first", "power"), [(TO_UNIT, 1), (step(gamma, input="rgb"), 2)])
def test_normalize_knows_a_image_of_0_to_1(small, tmp_path, first, power):
    saved = gtpipe.process(small, tmp_path / "unit", [first], backend="cpu").destination
    for before, after in zip(run(small), run(saved, step("normalize", mean=0.5, std=0.25)), strict=True):
        expected = ((before["rgb"] / 255) ** power - 0.5) / 0.25
        np.testing.assert_allclose(after["rgb"], expected.transpose(2, 0, 1), atol=1e-5)


def test_sensor_steps_know_a_image_of_0_to_1(small, backend):
    brighter = step("color_jitter", brightness=[1.5, 1.5])
    for before, after in zip(run(small), run(small, TO_UNIT, brighter, backend=backend), strict=True):
        np.testing.assert_allclose(after["rgb"], np.minimum(before["rgb"] * 1.5 / 255, 1), atol=1e-6)


def test_floats_of_unknown_scale_and_means_in_levels_are_refused(small, tmp_path):
    gtpipe.write(tmp_path / "own", [{"photo": np.full((4, 6, 3), 0.5, np.float32)}], kinds={"photo": "image"})
    with pytest.raises(PipelineError, match="Set 'full_scale'"):
        schema_after(tmp_path / "own", step("normalize", input="photo"))
    assert (run(tmp_path / "own", step("normalize", input="photo", full_scale=1))[0]["photo"] == 0.5).all()
    with pytest.raises(PipelineError, match=r"mean = 0.485\d* and std = 0.229"):
        schema_after(small, step("normalize", mean=123.7, std=58.4))
    with pytest.raises(PipelineError, match="would turn black"):
        schema_after(small, TO_UNIT, step("cast", input="rgb", to="byte"))


def test_a_image_of_labels_stays_marked(small):
    steps = step("colorize", input="semantic", output="rgb"), step("ops.mul", input="rgb", b=0.5), step("normalize")
    assert is_colorized(schema_after(small, *steps)["rgb"])


_SHARED = np.random.default_rng(0)
_OWN = random.Random(0)


@pytest.mark.parametrize(
    "function",
    [
        lambda ops, x: ops.mul(x, random.uniform(0.5, 1.5)),
        lambda ops, x: ops.neg(x) if random.random() < 0.5 else ops.copy(x),
        lambda ops, x: ops.mul(x, np.random.uniform(0.5, 1.5)),
        lambda ops, x: ops.mul(x, np.random.default_rng().uniform(0.5, 1.5)),
        lambda ops, x: ops.mul(x, _SHARED.uniform(0.5, 1.5)),
        lambda ops, x: ops.mul(x, _OWN.random()),
        lambda ops, x: ops.mul(x, random.Random().random()),
        lambda ops, x, rng=_SHARED: ops.mul(x, rng.random()),
    ],
)
def test_a_draw_in_python_is_refused(small, function):
    with pytest.raises(PipelineError, match=r"draws a random number in Python.*ops\.random_uniform"):
        schema_after(small, step(function, input="depth"))


def test_the_way_to_draw_that_the_refusal_names_differs_by_capture(small):
    def scaled(ops, depth):
        fixed = TensorFloat.from_numpy(np.random.default_rng(3).uniform(1, 1, 1))
        return ops.mul(ops.mul(depth, fixed), ops.random_uniform([], 0.5, 1.5, None))

    first, second = (row["depth"].max() / 3 for row in run(small, step(scaled, input="depth"), columns="depth"))
    assert first != second and min(first, second) >= 0.5 and max(first, second) < 1.5
