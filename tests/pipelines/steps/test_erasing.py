"""`random_erasing`. The painted pixels are the reference for every label."""

import numpy as np
import pytest
from law_backend import on_references  # noqa: F401
from law_sources import family_scene, processed, solo
from rows import boxes_by_id, extents
from stepping import by_id, run, step

import gtpipe
from gtpipe.errors import PipelineError

PAINT = [255, 0, 255]
ERASE = step("random_erasing", fill=PAINT)


def pairs(source, *steps):
    """Each row before and after, and its painted pixels."""
    for old, new in zip(run(source), run(source, *steps), strict=True):
        yield old, new, (new["rgb"] == PAINT).all(axis=2)


def test_rectangles_have_the_area_and_the_shape_that_were_asked_for(stored):
    places = set()
    for old, new, painted in pairs(stored, ERASE | {"area": [0.1, 0.2], "ratio": 2}):
        x, y, width, height = extents(painted.astype(int))[1]
        assert painted.sum() == width * height and 0.099 < painted.mean() < 0.202 and abs(width - 2 * height) <= 1
        np.testing.assert_array_equal(new["rgb"][~painted], old["rgb"][~painted])
        places.add((x, y))
    assert len(places) == 8


def test_labels_say_what_is_still_seen(stored, tmp_path):
    seen = {"gone": 0, "partly": 0, "joints": 0}
    for old, new, painted in pairs(stored, ERASE | {"count": 2, "mask_fill": 255, "probability": 0.8}):
        ids = np.where(painted, -1, old["instance"])
        np.testing.assert_array_equal(new["instance"], ids)
        np.testing.assert_array_equal(new["semantic"], np.where(painted, 255, old["semantic"]))
        np.testing.assert_equal(*([row[name] for name in ("depth", "range", "normal", "camera")] for row in (new, old)))
        assert boxes_by_id(new["boxes2d"]) == extents(ids)
        gone = extents(old["instance"]).keys() - extents(ids).keys()
        assert new["boxes3d"] == [each for each in old["boxes3d"] if each["instance_id"] not in gone]
        assert all(each["visible_pixels"] == (ids == id_).sum() for id_, each in by_id(new["instances"]).items())
        for id_ in extents(ids):
            left = (ids == id_).sum() / (old["instance"] == id_).sum()
            was = by_id(old["occlusion"])[id_]
            scaled = {name: was[name] * left for name in ("percent_visible", "visibility_in_frame")}
            assert by_id(new["occlusion"])[id_] == pytest.approx(was | scaled)
            seen["partly"] += left < 1
        for id_, each in by_id(new["keypoints"]).items():
            for point, was in zip(each["points"], by_id(old["keypoints"])[id_]["points"], strict=True):
                is_hidden = was["state"] == 2 and painted[int(was["y"]), int(was["x"])]
                assert point == was | ({"state": 1} if is_hidden else {})
                seen["joints"] += is_hidden
        seen["gone"] += len(gone)
    assert all(seen.values()), seen


@pytest.mark.slow
def test_unitys_boxes_and_counts_fit_what_is_left(real_data):
    source = gtpipe.open(real_data / "solo-groceries", columns=["rgb", "instance", "instances", "boxes2d"])[:1]
    [(old, new, painted)] = pairs(source, ERASE | {"count": 3})
    ids = np.where(painted, 0, old["instance"])
    assert boxes_by_id(new["boxes2d"]) == extents(ids) and len(new["boxes2d"]) < len(old["boxes2d"])
    assert all(each["visible_pixels"] == (ids == id_).sum() for id_, each in by_id(new["instances"]).items())


def test_the_result_is_valid(stored, tmp_path):
    assert not gtpipe.validate(
        processed(stored, tmp_path, [ERASE | {"mask_fill": 255}, step("jpeg"), step("fog", visibility=30)])
    ).findings


def test_a_parents_box_keeps_its_childs_pixels(tmp_path):
    for old, new, painted in pairs(
        solo(tmp_path / "run", scene=family_scene, sequences=8), ERASE, step("flip"), step("flip")
    ):
        parent, child, _ = sorted(extents(old["instance"]))
        family = np.isin(old["instance"], [parent, child]) & ~painted
        assert boxes_by_id(new["boxes2d"]).get(parent) == extents(family.astype(int)).get(1)


def test_without_a_mask_a_touched_objects_visibility_is_unknown(tmp_path):
    boxes = [{"instance_id": 1 + at, "label": "a", "x": 8 * at, "y": 0, "width": 8, "height": 8} for at in range(8)]
    row = {
        "rgb": np.zeros((8, 64, 3), np.uint8),
        "boxes2d": boxes,
        "occlusion": [{"instance_id": 1 + at, "percent_visible": 0.5} for at in range(8)],
        "attributes": [{"instance_id": 1 + at, "label": "a", "occluded": False} for at in range(8)],
    }
    source = gtpipe.write(tmp_path / "boxes", [row] * 3, kinds={"attributes": "attributes"}).destination
    for _, new, painted in pairs(source, ERASE | {"area": 0.33, "ratio": 2.6}):
        shares = dict(enumerate(painted.reshape(8, 8, 8).mean(axis=(0, 2)), start=1))
        assert 1 in shares.values() and by_id(new["boxes2d"]).keys() == {id_ for id_ in shares if shares[id_] < 1}
        for id_ in by_id(new["boxes2d"]):
            found = by_id(new["occlusion"])[id_]["percent_visible"], by_id(new["attributes"])[id_]["occluded"]
            assert found == ((None, None) if shares[id_] else (0.5, False))


@pytest.mark.parametrize("settings", [{"labels": "keep"}, {"output": "erased"}])
def test_labels_can_stay_and_noise_is_even(stored, settings):
    [old], [new] = (run(gtpipe.open(stored)[:1], *steps) for steps in ([], [ERASE | {"fill": "noise", **settings}]))
    erased = new.pop("erased") if "output" in settings else new["rgb"]
    noise = erased[(erased != old["rgb"]).any(axis=2)]
    assert (noise.min(), noise.max()) == (0, 255) and noise.mean() == pytest.approx(127.5, abs=4)
    np.testing.assert_equal(new | {"rgb": None}, old | {"rgb": None})


@pytest.mark.parametrize("made", ["one_hot", "keypoint_heatmaps", "instance_masks"])
def test_what_was_made_from_the_labels_before_is_refused(stored, made):
    with pytest.raises(PipelineError, match="Make it after this step"):
        gtpipe.batches(stored, [step(made), ERASE])


def test_boxes_stay_in_the_frames_pixels_when_the_mask_is_smaller(tmp_path):
    ids = np.zeros((16, 16), np.int32)
    ids[2:14, 4:12] = 1
    row = {"rgb": np.zeros((32, 32, 3), np.uint8), "instance": ids, "instances": [{"instance_id": 1, "label": "a"}]}
    row["boxes2d"] = [{"instance_id": 1, "label": "a", "x": 8, "y": 4, "width": 16, "height": 24}]
    source, boxes = gtpipe.write(tmp_path / "rows", [row] * 8).destination, set()
    for _, new, _ in pairs(source, ERASE | {"area": 0.3, "ratio": 3.4}):
        assert boxes_by_id(new["boxes2d"]) == extents(new["instance"].repeat(2, 0).repeat(2, 1))
        boxes.add(tuple(boxes_by_id(new["boxes2d"])[1]))
    assert len(boxes) > 1


def test_an_image_that_still_shows_what_the_labels_lost_is_refused(stored):
    steps = [step("gamma", output="second"), ERASE | {"input": "second"}]
    with pytest.raises(PipelineError, match="'rgb' still shows"):
        gtpipe.batches(stored, steps, columns=["rgb", "second", "boxes2d"])
    gtpipe.batches(stored, steps, columns=["second", "boxes2d"])
    gtpipe.batches(stored, [steps[0], steps[1] | {"labels": "keep"}], columns=["rgb", "second", "boxes2d"])
