"""`mask_fill`, and the windows of `crop_objects`. They run on the ops' NumPy references."""

import json

import cv2
import numpy as np
import pytest
from law_backend import on_references  # noqa: F401
from law_sources import solo
from stepping import by_id, projected, run, step

import gtpipe
from gtpipe.errors import GtpipeError

pytestmark = pytest.mark.filterwarnings("ignore::gtpipe.GtpipeWarning")

CROP = step("crop_objects", width=24, height=24)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return solo(tmp_path_factory.mktemp("padding") / "run")


def padded(mask_fill):
    return step("pad", top=6, mask_fill=mask_fill)


@pytest.mark.parametrize("mask_fill", [-1, 255, -100])
@pytest.mark.parametrize(
    "padding",
    [
        step("letterbox", width=64, height=64),
        step("affine", angle=20, scale=0.7),
        step("to_camera", distortion=[-0.3, 0.1, 0, 0, 0]),
    ],
)
def test_padding_gets_the_id_and_is_no_object_or_class(source, padding, mask_fill):
    later = step("flip"), step("boxes_from_mask"), step("one_hot", count=256), step("instance_masks", count=3)
    rows = run(source, padding | {"mask_fill": mask_fill, "fill": [0, 0, 255]}, *later)
    for row, plain in zip(rows, run(source, padding, *later), strict=True):
        is_padding = (row["rgb"] == [0, 0, 255]).all(axis=2)
        assert is_padding.any()
        assert np.array_equal(row["semantic"], np.where(is_padding, mask_fill, plain["semantic"]))
        assert np.array_equal(row["instance"], np.where(is_padding, -1, plain["instance"]))
        assert np.array_equal(row["one_hot"], plain["one_hot"] * ~is_padding)
        assert np.array_equal(row["masks"], plain["masks"])
        assert (row["boxes2d"], row["instances"]) == (plain["boxes2d"], plain["instances"])


def test_a_mask_of_bytes_is_widened_for_a_negative_id(source, tmp_path):
    narrow = gtpipe.process(source, tmp_path / "bytes", [step("cast", input="semantic", to="byte")]).destination
    [row, *_] = run(narrow, padded(-1), step("crop", width=60, height=50))
    assert np.array_equal(
        row["semantic"], np.pad(run(source)[0]["semantic"], ((6, 0), (0, 0)), constant_values=-1)[:50, :60]
    )


@pytest.mark.parametrize("mask_fill", [255, -100])
def test_no_export_or_check_takes_padding_for_a_class(source, tmp_path, mask_fill):
    stored = gtpipe.process(source, tmp_path / "stored", [padded(mask_fill)]).destination
    assert gtpipe.validate(stored).findings == []
    merged = gtpipe.convert([stored, solo(tmp_path / "other")], tmp_path / "merged").destination
    assert gtpipe.open(merged).schema["semantic"].details["ignored"] == [mask_fill]
    again = gtpipe.open(gtpipe.convert(stored, tmp_path / "solo", to="solo").destination)
    assert again.labels("semantic") == gtpipe.open(source).labels("semantic")
    assert not again[0]["semantic"].numpy()[:6].any()
    panoptic = gtpipe.convert(stored, tmp_path / "panoptic", to="coco-panoptic", split="train=1").destination
    annotations = json.loads(next(panoptic.rglob("panoptic_*.json")).read_text())["annotations"]
    assert [len(each["segments_info"]) for each in annotations] == [3, 3, 3]


def test_no_class_can_have_the_paddings_id(source, tmp_path):
    numbered = step("remap_labels", ids={"crate": 255})
    for steps in ([numbered, padded(255)], [padded(255), numbered]):
        with pytest.raises(GtpipeError, match=r"255.*-1"):
            run(source, *steps)
    parts = [gtpipe.process(source, tmp_path / each["use"], [each]).destination for each in (numbered, padded(255))]
    with pytest.raises(GtpipeError, match="marks the padding"):
        gtpipe.convert(parts, tmp_path / "merged")


def test_padding_does_not_hide_that_a_mask_is_blank(source, tmp_path):
    rows = [dict(row) for row in gtpipe.open(source, columns=["rgb", "semantic", "boxes2d"])]
    rows[1]["semantic"] = np.zeros((48, 64), np.int32)
    blank = gtpipe.write(tmp_path / "blank", rows, kinds=dict(gtpipe.open(source).schema.select(rows[0]))).destination
    result = gtpipe.process(blank, tmp_path / "out", [padded(255)], to="images")
    assert ["blank" in each.reason for each in result.skipped] == [True]


def windows(rows, frames):
    """Each crop's centre, as a shift in shares of its box, and its side over that of the plain window."""
    for row in rows:
        frame = frames[row["sequence"]]
        box, old, new = by_id(frame["boxes2d"])[row["object"]], frame["camera"], row["camera"]
        zoom, size = new["fx"] / old["fx"], np.array([box["width"], box["height"]])
        shift = np.array([new["cx"], new["cy"]]) - zoom * np.array([old["cx"], old["cy"]])
        matrix = np.c_[np.eye(2) * zoom, shift + zoom / 2 - 0.5]
        expected = cv2.warpAffine(frame["rgb"], matrix, (24, 24), borderMode=cv2.BORDER_REPLICATE)
        is_scene = row["semantic"] >= 0
        assert np.abs(expected.astype(int) - row["rgb"])[is_scene].max() <= 4
        yield *(((12 - shift) / zoom - [box["x"], box["y"]]) / size - 0.5), 24 / zoom / (1.2 * size.max())


def test_jitter_and_scale_move_each_window_over_the_scene(source):
    crop, frames = CROP | {"jitter": 0.2, "scale": [0.7, 1.5], "mask_fill": -1, "inside": False}, run(source)
    found = np.array([each for epoch in range(6) for each in windows(run(source, crop, epoch=epoch), frames)])
    assert len(np.unique(found.round(9))) == found.size == 6 * 9 * 3
    assert (found >= [-0.2, -0.2, 0.7]).all() and (found <= [0.2, 0.2, 1.5]).all()
    assert (np.ptp(found, axis=0) > [0.3, 0.3, 0.6]).all()
    np.testing.assert_allclose(
        list(windows(run(source, crop | {"probability": 0}), frames)), [[0, 0, 1]] * 9, atol=1e-9
    )


@pytest.mark.parametrize("settings", [{"jitter": 0.2, "scale": 2}, {"jitter": 2}, {"scale": 50}])
def test_jitter_and_scale_bring_in_no_padding_unless_it_is_asked_for(source, settings):
    crop, frames = CROP | settings | {"mask_fill": -1}, run(source)
    assert any((row["semantic"] < 0).any() for row in run(source, crop | {"inside": False}))
    rows = run(source, crop)
    assert all((row["semantic"] >= 0).all() for row in rows)
    for row, (*_, side) in zip(rows, windows(rows, frames), strict=True):
        box = by_id(frames[row["sequence"]]["boxes2d"])[row["object"]]
        as_high_as_the_image = 48 / (1.2 * max(box["width"], box["height"]))
        assert side == pytest.approx(min(settings.get("scale", 1), as_high_as_the_image))


def test_a_window_without_jitter_or_scale_stays_centred_and_is_padded(source):
    crop = CROP | {"margin": 1, "mask_fill": -1}
    for settings in ({}, {"jitter": 0.2, "probability": 0}):
        rows = run(source, crop | settings)
        assert any((row["semantic"] < 0).any() for row in rows)
        np.testing.assert_allclose(list(windows(rows, run(source))), [[0, 0, 3 / 1.2]] * 9, atol=1e-9)


def test_a_window_larger_than_the_image_keeps_its_size_and_shows_all_of_it(source):
    rows, frames = run(source, CROP | {"margin": 5.5, "jitter": 2, "scale": 3, "mask_fill": -1}), run(source)
    assert [side for *_, side in windows(rows, frames)] == pytest.approx([10] * 9)
    for row in rows:
        camera = row["camera"]
        halves = np.array([32, 24]) * camera["fx"] / frames[row["sequence"]]["camera"]["fx"]
        assert (np.abs(np.array([camera["cx"], camera["cy"]]) - 12) + halves <= 12 + 1e-9).all()


def test_a_joint_that_leaves_a_crop_keeps_its_position(source):
    frames, absent = run(source), 0
    for row in run(source, CROP | {"scale": 0.4}, step("rotate90")):
        for person in row["keypoints"]:
            before = by_id(frames[row["sequence"]]["keypoints"])[person["instance_id"]]
            for point, (x, y, z) in zip(person["points"], (each["position"] for each in before["points"]), strict=True):
                assert point["position"] == pytest.approx([-y, x, z])
                if not point["state"]:
                    absent += 1
                    assert point["x"] == point["y"] == 0
                    assert np.abs(projected(point["position"], row["camera"]) - 12).max() >= 12
    assert absent > 10
