import subprocess
import sys

import numpy as np
import pytest
from rows import boxes_by_id, extents
from scenes import written
from small_runs import write_solo
from stepping import by_id, edited, run, step

import gtpipe
from gtpipe.errors import DataError, PipelineError

LISTS = ["boxes2d", "boxes3d", "keypoints", "instances", "occlusion"]


def schema_after(source, *steps, **options):
    return gtpipe.batches(source, list(steps), **options).schema


def names_of_pixels(mask, labels):
    return np.vectorize(lambda number: labels.get(number, ""))(mask)


def test_remap_renames_merges_drops_and_renumbers_everywhere(stored, backend):
    remap = step(
        "remap_labels", rename={"Crate": "box", "carton": "box"}, drop="globe", ids={"box": 2}, renumber_from=1
    )
    schema, names = schema_after(stored, remap), {"crate": "box", "carton": "box", "globe": ""}
    assert schema["boxes2d"].labels == schema["instance"].labels == {1: "ball", 2: "box", 3: "gift box", 4: "pallet"}
    assert set(schema["semantic"].details["palette"]) == {"ball", "box", "gift box"}
    for old, new in zip(run(stored), run(stored, remap, backend=backend), strict=True):
        globes = [each["instance_id"] for each in old["instances"] + old["boxes3d"] if each["label"] == "globe"]
        assert all(set(by_id(new[name])) == set(by_id(old[name])) - set(globes) for name in LISTS)
        np.testing.assert_array_equal(new["instance"], np.where(np.isin(old["instance"], globes), 0, old["instance"]))
        for name in LISTS[:-1]:
            for each in new[name]:
                was = by_id(old[name])[each["instance_id"]]["label"]
                assert each["label"] == names.get(was, was) == schema[name].labels[each["label_id"]]
        old_labels = {number: names.get(name, name) for number, name in gtpipe.open(stored).labels("semantic").items()}
        np.testing.assert_array_equal(
            names_of_pixels(new["semantic"], schema["semantic"].labels), names_of_pixels(old["semantic"], old_labels)
        )


def test_merged_classes_take_the_lowest_id_and_others_keep_theirs(stored):
    schema = schema_after(stored, step("remap_labels", rename={"globe": "ball"}, columns="instances"))
    assert schema["instance"].labels == {1: "crate", 2: "ball", 5: "carton", 9: "gift box", 20: "pallet"}
    assert "globe" in schema["boxes2d"].labels.values()


def test_counting_from_0_is_refused_only_for_a_semantic_mask(stored):
    pipeline = {"keep": ["boxes2d"], "step": [step("remap_labels", renumber_from=0)]}
    assert gtpipe.batches(stored, pipeline).schema["boxes2d"].labels[0] == "ball"
    with pytest.raises(PipelineError, match="the background's id"):
        run(stored, *pipeline["step"])


@pytest.mark.parametrize(
    ("settings", "passes"),
    [
        ({"classes": ["crate", "BALL"]}, lambda each: each["label"] in ("crate", "ball")),
        ({"exclude": "crate"}, lambda each: each["label"] != "crate"),
        ({"min_pixels": 400}, lambda each: each.get("visible_pixels", 0) >= 400),
        (
            {"min_width": 20, "min_height": 25},
            lambda each: each.get("width", 99) >= 20 and each.get("height", 99) >= 25,
        ),
        ({"min_visibility": 0.8}, lambda each: each.get("percent_visible", 1) >= 0.8),
        ({"min_distance": 6, "max_distance": 8}, lambda each: 6 <= np.linalg.norm(each["translation"]) <= 8),
    ],
)
def test_each_test_removes_an_object_from_all_lists(stored, settings, passes):
    removed = 0
    for old, new in zip(run(stored), run(stored, step("filter_objects", **settings)), strict=True):
        facts = {}
        for each in (each for name in LISTS for each in old[name]):
            facts.setdefault(each["instance_id"], {}).update(each)
        gone = {number for number, each in facts.items() if "label" in each and not passes(each)}
        for name in LISTS[:-1]:
            assert new[name] == [each for each in old[name] if each["instance_id"] not in gone]
        assert not gone & set(by_id(new["occlusion"]))
        removed += len(gone)
    assert 5 < removed < 70


@pytest.mark.parametrize(("settings", "fill"), [({"pixels": "keep"}, None), ({}, 0), ({"pixels": "ignore"}, -1)])
def test_what_becomes_of_a_removed_objects_pixels(stored, backend, settings, fill):
    for old, new in zip(
        run(stored), run(stored, step("filter_objects", exclude="crate", **settings), backend=backend), strict=True
    ):
        crates = np.isin(
            old["instance"], [each["instance_id"] for each in old["instances"] if each["label"] == "crate"]
        )
        for name in ("instance", "semantic"):
            np.testing.assert_array_equal(new[name], old[name] if fill is None else np.where(crates, fill, old[name]))


def test_ids_far_apart_and_past_float32(sample, backend, tmp_path):
    def scattered(capture):
        for each in (each for found in capture["annotations"] for each in found.get("instances", ())):
            if "instanceId" in each:
                each["instanceId"] = 2**31 - 1 - each["instanceId"] * 1024

    source = edited(sample, tmp_path / "solo", scattered)
    labels = schema_after(source, step("semantic_from_instance"))["semantic"].labels
    for row in run(source, step("semantic_from_instance", output="made"), backend=backend):
        assert row["instance"].max() > 2**30
        np.testing.assert_array_equal(
            names_of_pixels(row["made"], labels),
            names_of_pixels(row["semantic"], gtpipe.open(source).labels("semantic")),
        )


def test_semantic_from_instance_keeps_0_for_the_background(stored):
    steps = step("remap_labels", renumber_from=0, columns="instance"), step("semantic_from_instance")
    assert schema_after(stored, *steps)["semantic"].labels[1] == "ball"
    for row in run(stored, *steps):
        np.testing.assert_array_equal(row["semantic"] > 0, row["instance"] > 0)


def test_a_capture_without_its_instance_mask_keeps_its_semantic_one(sample, tmp_path):
    source = edited(sample, tmp_path / "solo", lambda capture: None)
    next(source.glob("sequence.0/step0.camera.instance*")).unlink()
    old, new = run(source)[0], run(source, step("filter_objects", exclude="crate"))[0]
    assert new["instance"] is None and np.array_equal(new["semantic"], old["semantic"])


@pytest.mark.parametrize(
    ("settings", "passes"),
    [
        ({"sensors": "Camera_0"}, lambda row: row["sensor"] == "camera_0"),
        ({"has": ["depth", "boxes2d"]}, lambda row: row["depth"] is not None),
        ({"min_objects": 5}, lambda row: len(row["boxes2d"]) >= 5),
        ({"max_objects": 4}, lambda row: len(row["boxes2d"]) <= 4),
        ({"classes": "globe"}, lambda row: any(box["label"] == "globe" for box in row["boxes2d"])),
    ],
)
def test_filter_frames_sees_what_earlier_steps_left(stored, settings, passes, tmp_path):
    before = step("random_crop", width=90, height=70), step("filter_objects", min_pixels=1)
    expected = [(row["step"], row["sensor"], row["boxes2d"]) for row in run(stored, *before) if passes(row)]
    gtpipe.process(stored, tmp_path / "out", [*before, step("filter_frames", **settings)], backend="cpu")
    for rows in (run(stored, *before, step("filter_frames", **settings), size=3), run(tmp_path / "out")):
        assert [(row["step"], row["sensor"], row["boxes2d"]) for row in rows] == expected
    assert 0 < len(expected) < 8


def test_a_filter_may_leave_nothing(stored, tmp_path):
    nothing = step("filter_frames", min_objects=99)
    assert run(stored, nothing, step("crop_objects", width=8, height=8)) == []
    with pytest.warns(gtpipe.GtpipeWarning, match="left no row"):
        assert gtpipe.process(stored, tmp_path / "out", [nothing]).written == len(gtpipe.open(tmp_path / "out")) == 0


def test_one_hot_and_instance_masks(stored, backend):
    steps = step("filter_objects", exclude="ball", pixels="ignore"), step("one_hot"), step("instance_masks", count=12)
    highest = max(gtpipe.open(stored).labels("semantic"))
    for row in run(stored, *steps, backend=backend):
        assert row["one_hot"].dtype == row["masks"].dtype == np.uint8
        np.testing.assert_array_equal(row["one_hot"], [row["semantic"] == number for number in range(highest + 1)])
        expected = [row["instance"] == box["instance_id"] for box in row["boxes2d"]]
        np.testing.assert_array_equal(row["masks"], expected + [np.zeros((144, 192))] * (12 - len(expected)))


def test_instance_masks_without_a_count(stored, backend):
    for row in run(stored, step("instance_masks"), size=1, backend=backend):
        assert [extents(plane)[1] for plane in row["masks"]] == list(boxes_by_id(row["boxes2d"]).values())
    with pytest.raises(DataError, match="Raise 'count'"):
        run(stored, step("instance_masks", count=2))
    with pytest.raises(PipelineError, match="removes objects that 'masks' shows"):
        run(stored, step("instance_masks"), step("filter_objects", min_pixels=9))


@pytest.mark.parametrize("hidden", [True, False])
def test_keypoint_heatmaps(stored, backend, hidden):
    v, u = np.indices((29, 39)) + 0.5
    for row in run(stored, step("keypoint_heatmaps", stride=5, sigma=1.5, hidden=hidden), backend=backend):
        expected = np.zeros((8, 29, 39))
        for point in (point for person in row["keypoints"] for point in person["points"]):
            if point["state"] == 2 or (hidden and point["state"]):
                bell = np.exp(-((u - point["x"] / 5) ** 2 + (v - point["y"] / 5) ** 2) / 4.5)
                expected[point["index"]] = np.maximum(expected[point["index"]], bell)
        np.testing.assert_allclose(row["heatmaps"], expected, atol=1e-5)


def test_coco_keypoints_takes_unitys_joints_in_cocos_order(real_data):
    source = real_data / "solo-0.10"
    old, new = (
        run(source, *steps, columns="keypoints")[0]["keypoints"][0]["points"]
        for steps in ([], [step("coco_keypoints")])
    )
    order = [0, 15, 14, 17, 16, 5, 2, 6, 3, 7, 4, 11, 8, 12, 9, 13, 10]
    assert new == [old[unitys] | {"index": at} for at, unitys in enumerate(order)]
    either_way = [step("flip"), step("coco_keypoints")], [step("coco_keypoints"), step("flip")]
    assert run(source, *either_way[0], columns="keypoints") == run(source, *either_way[1], columns="keypoints")


def test_boxes_come_from_the_mask_where_there_is_no_box_labeler(stored):
    for old, new in zip(run(stored), run(stored, step("drop", input="boxes2d"), step("boxes_from_mask")), strict=True):
        assert by_id(new["boxes2d"]) == by_id(old["boxes2d"])


def test_ids_of_any_size_and_spacing_are_looked_up(tmp_path):
    scattered = np.random.default_rng(0).integers(1, 2**31, 300).tolist()
    listed = [[1, 2, 2**31 - 1, 255, 256, 257], list(range(512, 512 * 200, 512)), scattered, []]
    captures, expected = [], []
    for ids in listed:
        # Each is followed by an id that is not listed, and would share its slot in a table of 512 or 1,024.
        painted = np.resize([0, -7, *ids, *((id ^ 1 << 29) or 9 for id in ids)], (32, 32))
        objects = [{"instance_id": id, "label_id": 1 + id % 3} for id in ids]
        captures.append({"instance": painted.astype(np.int32), "instances": objects})
        expected.append(np.where(np.isin(painted, ids), 1 + painted % 3, np.where(painted > 0, -1, painted)))
    source = written(tmp_path / "data", captures, {1: "a", 2: "b", 3: "c"})
    rows = run(source, step("semantic_from_instance"), columns="semantic")
    np.testing.assert_array_equal([row["semantic"] for row in rows], expected)


def test_filtering_boxes_loads_no_numba(tmp_path):
    source = write_solo(tmp_path / "run", ["boxes"])
    code = (
        "import sys, gtpipe\n"
        "steps = [{'use': 'filter_objects', 'min_width': 15, 'classes': ['crate', 'cone']}]\n"
        "boxes = next(gtpipe.batches(sys.argv[1], steps, columns='boxes2d'))['boxes2d']\n"
        "print(*map(len, boxes), 'numba' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, source], text=True).strip() == "1 1 1 False"
