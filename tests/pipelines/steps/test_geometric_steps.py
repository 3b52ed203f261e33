import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest
from PIL import Image
from rows import boxes_by_id, extents
from stepping import by_id, distances_outside, edited, run, step, unprojected

import gtpipe
from gtpipe.errors import DataError, PipelineError

PIXELS = ["rgb", "instance", "depth"]
LISTS = ["boxes2d", "boxes3d", "keypoints", "instances", "occlusion"]


def padded(array, rows, columns):
    return np.pad(array, [rows, columns, (0, 0)][: array.ndim])


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([step("crop", x=7, y=9, width=50, height=40)], lambda a: a[9:49, 7:57]),
        ([step("center_crop", width=100, height=45)], lambda a: a[50:95, 46:146]),
        ([step("flip")], lambda a: a[:, ::-1]),
        ([step("flip", direction="Vertical")], lambda a: a[::-1]),
        ([step("rotate90")], np.rot90),
        ([step("rotate90", turns=-1), step("flip")], lambda a: np.rot90(a, -1)[:, ::-1]),
        ([step("pad", left=3, bottom=5)], lambda a: padded(a, (0, 5), (3, 0))),
        ([step("pad", multiple_of=32, width=200, center=True)], lambda a: padded(a, (8, 8), (16, 16))),
        (
            [step("crop", x=20, width=50, height=40), step("pad", left=4)],
            lambda a: padded(a[:40, 20:70], (0, 0), (4, 0)),
        ),
    ],
)
def test_whole_pixels_move_as_in_numpy(stored, backend, steps, expected):
    for old, new in zip(run(stored)[::2], run(stored, *steps, columns=PIXELS, backend=backend)[::2], strict=True):
        for name in PIXELS:
            np.testing.assert_array_equal(new[name], expected(old[name]))


def test_letterbox_is_opencvs_resize_between_bars(stored, backend):
    old = run(stored)[0]
    new = run(stored, step("letterbox", width=100, height=100, fill=[114, 0, 9]), columns=PIXELS, backend=backend)[0]
    np.testing.assert_allclose(new["rgb"][12:87], cv2.resize(old["rgb"].astype(float), (100, 75)), atol=0.51)
    for bar in (np.s_[:12], np.s_[87:]):
        assert (new["rgb"][bar] == [114, 0, 9]).all() and not new["instance"][bar].any() and not new["depth"][bar].any()


def test_antialiasing_is_pillows(stored, backend):
    new = run(stored, step("resize", longest_side=50, antialias=True), columns="rgb", backend=backend)[0]["rgb"]
    expected = Image.fromarray(run(stored)[0]["rgb"]).resize((50, 38), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(new, np.asarray(expected, float), atol=1)


def test_affine_is_opencvs_warp_and_never_blends_depth(stored, backend):
    old = run(stored)[0]
    new = run(stored, step("affine", angle=25, scale=1.2, x=4, y=-6), columns=PIXELS, backend=backend)[0]
    matrix = cv2.getRotationMatrix2D((95.5, 71.5), 25, 1.2) + np.array([[0, 0, 4], [0, 0, -6]])
    inside = cv2.warpAffine(np.ones((144, 192)), matrix, (192, 144)) > 0.9999
    # Older releases of OpenCV round coordinates to 1/32 of a pixel.
    errors = np.abs(new["rgb"] - cv2.warpAffine(old["rgb"].astype(np.float32), matrix, (192, 144)))[inside]
    assert errors.max() < 5 and errors.mean() < 0.35
    nearest = cv2.warpAffine(old["depth"], matrix, (192, 144), flags=cv2.INTER_NEAREST)
    assert (new["depth"] == nearest).mean() > 0.995 and np.isin(new["depth"], [0, *old["depth"].flat]).all()


def test_a_shear_leans_right_and_needs_the_camera_left_out(stored):
    leaning = step("affine", shear=45)
    old, new = run(stored)[0]["instance"], run(stored, leaning, columns="instance")[0]["instance"]
    assert (new[61, 30:150] == old[61, 20:140]).all() or (new[61, 30:150] == old[61, 19:139]).all()
    with pytest.raises(PipelineError, match="No pinhole camera"):
        run(stored, leaning)
    with pytest.raises(DataError, match="No pinhole camera"):
        run(stored, step("resize", width=50, height=140), step("affine", angle=30), columns="camera")


def test_consecutive_steps_resample_once(stored, backend):
    there_and_back = step("resize", scale=0.25), step("flip"), step("resize", scale=4), step("flip")
    np.testing.assert_array_equal(
        run(stored, *there_and_back, columns="rgb", backend=backend)[0]["rgb"], run(stored)[0]["rgb"]
    )


def test_objects_that_left_leave_every_list_and_nothing_is_stale(stored):
    for old, new in zip(run(stored), run(stored, step("crop", x=96, width=60, height=144)), strict=True):
        left = set(extents(old["instance"])) - set(extents(new["instance"]))
        assert left
        assert all(set(by_id(new[name])) == set(by_id(old[name])) - left for name in LISTS)
        assert {each["percent_visible"] for each in new["occlusion"]} <= {None}


def test_without_a_mask_boxes_are_moved_and_clipped(stored):
    crop = step("drop", input="instance"), step("crop", x=96, y=10, width=60, height=100)
    for old, new in zip(run(stored), run(stored, *crop), strict=True):
        expected = {}
        for instance_id, (x, y, width, height) in boxes_by_id(old["boxes2d"]).items():
            (left, right), (top, bottom) = (
                np.clip([x - 96, x + width - 96], 0, 60),
                np.clip([y - 10, y + height - 10], 0, 100),
            )
            if right > left and bottom > top:
                expected[instance_id] = left, top, right - left, bottom - top
        assert boxes_by_id(new["boxes2d"]) == expected
        assert {each["visible_pixels"] for each in new["instances"]} <= {None}


def test_a_flip_swaps_unitys_joints_by_name(real_data):
    source = gtpipe.open(real_data / "solo-0.10")
    names = [joint["label"] for joint in source.schema["keypoints"].details["template"]["keypoints"]]
    old, new = (run(source, *steps, columns="keypoints")[0]["keypoints"][0]["points"] for steps in ([], [step("flip")]))
    for name, other in (("left_wrist", "right_wrist"), ("right_hip", "left_hip"), ("neck", "neck")):
        was, now = old[names.index(other)], new[names.index(name)]
        assert (now["x"], now["y"], now["state"]) == pytest.approx((1024 - was["x"], was["y"], was["state"]))


def test_points_follow_a_flip_and_a_rotation(stored, backend):
    chain = step("flip"), step("rotate90"), step("crop", x=10, y=20, width=100, height=100)
    for row in run(stored, *chain, columns=["position", "depth", "range", "camera"], backend=backend):
        np.testing.assert_allclose(row["position"], unprojected(row), atol=1e-4, rtol=1e-5)


def test_random_draws_differ_by_capture_seed_and_epoch_and_stay_in_bounds(stored):
    crop = step("random_resized_crop", width=96, height=72, area=[0.25, 0.5], ratio=[1, 2])

    def windows(**options):
        pairs = zip(run(stored, columns="camera"), run(stored, crop, columns="camera", **options), strict=True)
        return [
            (round(96 * a["camera"]["fx"] / b["camera"]["fx"]), round(72 * a["camera"]["fy"] / b["camera"]["fy"]))
            for a, b in pairs
        ]

    drawn = windows() + windows(seed=1) + windows(epoch=1)
    assert len(set(drawn)) > 20
    assert all(0.24 < width * height / 192 / 144 < 0.51 and 0.98 < width / height < 2.04 for width, height in drawn)
    flipped = [
        row["camera"]["cx"] > 96
        for seed in range(25)
        for row in run(stored, step("random_flip", probability=0.2), columns="camera", seed=seed)[1::2]
    ]
    assert 8 < sum(flipped) < 35


@pytest.mark.parametrize("alone", [False, True])
def test_crop_objects_gives_a_centred_row_for_each_box(stored, backend, alone, tmp_path):
    crop = step("crop_objects", width=64, height=48, margin=0.25, alone=alone)
    result = gtpipe.process(stored, tmp_path / "crops", [crop], backend=backend)
    rows = run(tmp_path / "crops")
    sources = [(old, box) for old in run(stored) for _, box in sorted(by_id(old["boxes2d"]).items())]
    assert (result.read, result.written) == (8, len(sources))
    for (old, box), row in zip(sources, rows, strict=True):
        assert (row["step"], row["sensor"], row["object"]) == (old["step"], old["sensor"], box["instance_id"])
        scale = min(64 / box["width"], 48 / box["height"]) / 1.5
        assert row["camera"]["fx"] == pytest.approx(old["camera"]["fx"] * scale)
        assert row["camera"]["cx"] == pytest.approx(32 + (old["camera"]["cx"] - box["x"] - box["width"] / 2) * scale)
        assert boxes_by_id(row["boxes2d"]) == extents(row["instance"]) and row["object"] in by_id(row["boxes3d"])
    assert (max(len(row["boxes2d"]) for row in rows) == 1) == alone


@pytest.mark.parametrize("drop_last", [False, True])
def test_batches_keep_their_size_when_steps_change_the_rows(stored, drop_last):
    crop, total = [step("crop_objects", width=8, height=8)], sum(len(row["boxes2d"]) for row in run(stored))
    feed = gtpipe.batches(stored, crop, 7, columns="camera", drop_last=drop_last)
    expected = [7] * (total // 7) + [total % 7] * (not drop_last)
    assert [batch.size for batch in feed] == expected and len(feed) == len(expected) and total % 7
    shares = [run(stored, *crop, columns="camera", rank=rank, world_size=2) for rank in (0, 1)]
    assert len(shares[0]) == len(shares[1]) == total // 2


def test_frames_of_different_sizes_stack_only_after_a_step_makes_them_equal(sample, backend, tmp_path):
    generate = [sys.executable, sample.parent / "generate.py", tmp_path / "mixed", "--width", "60", "--height", "90"]
    subprocess.run([*generate, "--sequences", "1", "--workers", "1"], check=True)
    shutil.copytree(sample / "sequence.1", tmp_path / "mixed" / "sequence.1")
    with pytest.raises(PipelineError, match="Add a 'resize' step"):
        run(tmp_path / "mixed", step("flip"), columns="rgb", size=32)
    steps = step("flip"), step("letterbox", width=64, height=64), step("boxes_from_mask")
    rows = run(tmp_path / "mixed", *steps, columns=["instance", "boxes2d"], size=32, backend=backend)
    assert len(rows) == 8 and all(boxes_by_id(row["boxes2d"]) == extents(row["instance"]) for row in rows)


def test_a_fisheye_is_not_given_a_wrong_camera(sample, tmp_path):
    fisheye = edited(sample, tmp_path / "solo", lambda capture: capture.update(projection="fisheye"))
    assert run(fisheye, step("resize", scale=0.5), columns="camera")[0]["camera"]["width"] == 96
    for steps, column in (([step("center_crop", width=9, height=9)], "camera"), ([step("points")], "points")):
        with pytest.raises(DataError, match="fisheye"):
            run(fisheye, *steps, columns=column)


@pytest.mark.parametrize("first", [step("flip"), step("resize", scale=0.7)])
@pytest.mark.parametrize("between", [step("filter_objects", min_pixels=1), step("depth_noise", std=0, edge_dropout=0)])
def test_masks_and_depth_keep_to_the_same_pixels_when_a_step_rewrites_one_of_them(stored, backend, first, between):
    for row in run(stored, first, between, step("resize", scale=0.5), backend=backend)[::2]:
        np.testing.assert_allclose(row["depth"], row["position"][..., 2], rtol=1e-5)
        assert distances_outside(row, row["position"])[0].max() < 1e-4


@pytest.mark.parametrize(("old", "new"), [(54, 9), (98, 49), (186, 93), (154, 35)])
def test_a_centre_on_a_pixels_edge_takes_the_next_pixel(tmp_path, backend, old, new):
    """The centre of pixel i comes from (2i + 1) * old / (2 * new), which floats can put a hair below an integer."""
    row = {"semantic": np.arange(old, dtype=np.int32)[None]}
    source = gtpipe.write(tmp_path / "in", [row], kinds={"semantic": "semantic"}).destination
    for steps in ([], [step("flip"), step("resize", width=3 * old + 1, height=1), step("flip")]):
        resized = run(source, *steps, step("resize", width=new, height=1), backend=backend)[0]["semantic"]
        assert resized[0].tolist() == [(2 * i + 1) * old // (2 * new) for i in range(new)]
