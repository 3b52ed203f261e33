"""Steps in unusual orders, and on data with parts missing: a label is right or refused, never stale."""

import numpy as np
import pytest
from rows import boxes_by_id
from stepping import by_id, edited, projected, rotation, run, step

import gtpipe
from gtpipe.errors import PipelineError

CROP = step("crop", x=96, y=20, width=60, height=90)
SIGNS = np.array([(x, y, z) for x in (-1, 1) for y in (-1, 1) for z in (-1, 1)])


def corners(box):
    return SIGNS * box["size"] / 2 @ rotation(box["rotation"]).T + box["translation"]


@pytest.mark.parametrize(
    "later",
    [
        [step("drop", input="instance"), step("pad", right=9)],
        [step("drop", input=["instances", "boxes2d"]), step("pad", right=9)],
        [step("pad", right=9, leave="instance")],
    ],
)
def test_what_a_crop_measured_outlasts_the_mask(stored, later):
    names = ["boxes3d", "keypoints"] + ["boxes2d"] * ("boxes2d" not in str(later))
    for old, new in zip(run(stored, CROP, columns=names), run(stored, CROP, *later, columns=names), strict=True):
        assert new == old


def test_boxes_from_mask_does_not_bring_back_what_left_a_capture_without_a_mask(sample, tmp_path):
    def unmask(capture):
        if capture["id"] == "camera":
            capture["annotations"] = [each for each in capture["annotations"] if "Instance" not in each["@type"]]

    source = edited(sample, tmp_path / "solo", unmask)
    cropped = run(source, CROP, columns="boxes2d")
    for old, new in zip(cropped, run(source, CROP, step("boxes_from_mask"), columns="boxes2d"), strict=True):
        assert boxes_by_id(new["boxes2d"]) == boxes_by_id(old["boxes2d"])
    assert all(box["width"] * box["height"] > 0 for row in cropped for box in row["boxes2d"])


def test_boxes_from_mask_leaves_a_box_that_the_mask_does_not_list_where_the_warps_took_it(sample, tmp_path):
    stray = {"instanceId": 9999, "labelId": 1, "labelName": "stray", "origin": [8.0, 4.0], "dimension": [20.0, 12.0]}

    def add_stray(capture):
        for each in capture["annotations"]:
            if "BoundingBox2D" in each["@type"]:
                each["values"] = [*each.get("values", []), stray]

    steps = step("resize", scale=0.5), step("flip"), step("boxes_from_mask")
    names = ["boxes2d", "camera"]
    plain, source = run(sample, *steps, columns=names), edited(sample, tmp_path / "solo", add_stray)
    for old, new in zip(plain, run(source, *steps, columns=names), strict=True):
        *others, moved = new["boxes2d"]
        assert others == old["boxes2d"]
        assert [moved[key] for key in ("x", "y", "width", "height")] == [new["camera"]["width"] - 14, 2, 10, 6]


def test_with_only_3d_boxes_those_beyond_an_edge_leave(stored):
    alone = step("drop", input=["instance", "boxes2d", "keypoints"])
    names, left = ["boxes3d", "camera"], 0
    for old, new in zip(run(stored, columns=names), run(stored, alone, CROP, columns=names), strict=True):
        pixels = {each["instance_id"]: projected(corners(each), old["camera"]) for each in old["boxes3d"]}
        inside = {key for key, at in pixels.items() if (at.max(0) > (96, 20)).all() and (at.min(0) < (156, 110)).all()}
        assert set(by_id(new["boxes3d"])) == inside
        left += len(pixels) - len(inside)
    assert left


@pytest.mark.parametrize("axes", ["opencv", "opengl"])
def test_projected_corners_keep_their_order_through_a_change_of_axes(stored, axes):
    steps = step("project_boxes3d"), step("axes", to=axes)
    row = run(stored, *steps, columns=["boxes3d", "projected_boxes", "camera"])[0]
    for box, flat in zip(row["boxes3d"], row["projected_boxes"], strict=True):
        expected = projected(corners(box), row["camera"], axes)
        np.testing.assert_allclose(np.transpose([flat["u"], flat["v"]]), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([step("one_hot"), step("filter_objects", exclude="ball")], "removes objects that 'one_hot' shows"),
        ([step("instance_masks"), step("boxes_from_mask")], "rewrites 'boxes2d', which 'masks' shows"),
        ([step("drop", input="instance"), step("filter_objects", min_width=2)], "without an instance mask"),
        ([step("drop", input="instance"), step("crop_objects", width=8, height=8, alone=True)], "do not set 'alone'"),
        ([CROP, step("filter_objects", min_width=2), step("filter_objects", min_visibility=0.5)], "after a crop"),
        ([step("drop", input="keypoints"), step("filter_frames", objects="keypoints")], "KeypointLabeler"),
    ],
)
def test_an_order_that_would_leave_a_label_stale_is_refused(stored, steps, message):
    with pytest.raises(PipelineError, match=message):
        run(stored, *steps)


def test_a_chosen_fill_is_normalised_like_the_image(stored):
    normalize = step("normalize", mean=[0.5, 0.4, 0.3], std=0.2)
    chosen = run(stored, normalize, step("pad", left=2, fill=[255, 102, 0]), columns="rgb")[0]["rgb"]
    np.testing.assert_allclose(chosen[:, 0, 0], [2.5, 0, -1.5], atol=1e-6)
    assert not run(stored, normalize, step("pad", left=2), columns="rgb")[0]["rgb"][:, :, :2].any()


def test_a_letterbox_can_be_turned_despite_its_rounding(stored):
    steps = step("letterbox", width=102, height=102), step("affine", angle=45)
    names = ["keypoints", "camera"]
    for row in run(stored, *steps, columns=names):
        seen = [point for each in row["keypoints"] for point in each["points"] if point["state"]]
        for point in seen:
            np.testing.assert_allclose(projected(point["position"], row["camera"]), (point["x"], point["y"]), atol=0.5)


def test_custom_files_stay_through_a_geometric_step(sample, tmp_path):
    note = {"@type": "example.com/Note", "id": "note", "sensorId": "camera", "filename": "note.txt"}
    source = edited(sample, tmp_path / "solo", lambda capture: capture["annotations"].append(note))
    for sequence in source.glob("sequence.*"):
        (sequence / "note.txt").write_text("as rendered")
    old, new = (run(source, *steps, columns="files", size=1)[0]["files"] for steps in ([], [step("flip")]))
    assert old.size and new.tobytes() == old.tobytes()


@pytest.mark.filterwarnings("ignore::gtpipe.GtpipeWarning")
@pytest.mark.parametrize("first", [[], [step("drop", input="camera")]])
def test_legacy_captures_without_an_image_are_passed_over(real_data, first):
    assert len(run(real_data / "legacy-people", *first, step("flip"), columns="boxes2d")) == 4


def test_a_random_turn_is_the_same_to_the_bit_alone_and_in_a_batch(stored):
    steps = step("random_affine", angle=40, scale=[0.5, 2], shift=0.1), step("random_affine", angle=20)
    alone, together = (run(stored, *steps, columns=["keypoints", "boxes3d", "camera"], size=size) for size in (1, 8))
    assert alone == together


def test_an_empty_file_is_not_taken_for_a_pipeline(stored, tmp_path):
    (tmp_path / "empty.toml").write_text("# nothing yet\n")
    with pytest.raises(PipelineError, match="is empty"):
        gtpipe.batches(stored, tmp_path / "empty.toml", 1)


def test_a_mask_of_objects_without_labels_makes_no_semantic_mask(tmp_path):
    row = {"instance": np.ones((4, 4), np.int32), "instances": [{"instance_id": 1}]}
    source = gtpipe.write(tmp_path / "in", [row], kinds={name: name for name in row}).destination
    with pytest.raises(PipelineError, match="have no labels"):
        run(source, step("semantic_from_instance"))
