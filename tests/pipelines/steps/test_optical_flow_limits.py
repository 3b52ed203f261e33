"""What `optical_flow` calls unknown, what it refuses, and that a row's flow is its own."""

import random

import numpy as np
import pytest
from law_backend import on_references  # noqa: F401
from law_sources import fresh, processed
from law_steps import CAMERAS, GEOMETRIC, MIXING, busy
from rows import rows_of
from scenes import capture, written
from stepping import run, step

import gtpipe
from gtpipe.errors import PipelineError

FLOW = step("optical_flow")
RESULTS = ["flow", "scene_flow", "flow_occluded", "flow_valid"]
LABELS = {1: "plate", 2: "person"}
WALL, PLATE = 10.0, 3.0
"""Their depths. With a focal length of 30, a pixel is 1/3 m wide on the wall and 0.1 m on the plate."""


def frame(at, camera_x=0.0, **changes):
    """A plate before a wall, with sky above. It moves 2 pixels to the right in each step."""
    mask = np.zeros((24, 32), np.int32)
    left = 4 + 2 * at - round(camera_x * 10)
    mask[8:16, left : left + 8] = 7
    row = capture(mask, {7: 1}, LABELS)
    depth = np.where(mask, PLATE, WALL).astype(np.float32)
    depth[:2] = 0
    pose = {"translation": [(left - 12) / 10, 0, PLATE], "size": [0.8, 0.8, 0.01], "rotation": [0, 0, 0, 1]}
    row["camera"]["position"] = [camera_x, 0, 0]
    keys = {"run": "run", "sequence": 0, "step": at, "sensor": "camera"}
    return row | keys | {"depth": depth, "boxes3d": [row["instances"][0] | pose]} | changes


def with_box(row, **changes):
    return row | {"boxes3d": [row["boxes3d"][0] | changes]}


def with_joints(row, lift=0.0, in_3d=True):
    x, _, z = row["boxes3d"][0]["translation"]
    places = [[x, 0, z], [x + 0.2, 0.2 + lift, z]]
    points = [{"index": at, "state": 2, "position": each if in_3d else None} for at, each in enumerate(places)]
    return row | {"keypoints": [row["instances"][0] | {"points": points}]}


def first(tmp_path, *frames, **settings):
    return run(written(fresh(tmp_path), list(frames), LABELS), FLOW | settings, size=1)[0]


def shares(row):
    """Of the plate and of the wall, the part that is valid."""
    plate = row["instance"] > 0
    return row["flow_valid"][plate].mean(), row["flow_valid"][~plate & (row["depth"] > 0)].mean()


def test_a_plate_slides_over_a_wall_while_the_camera_moves(tmp_path):
    row = first(tmp_path, frame(0), frame(1, camera_x=0.1))
    plate, wall = row["instance"] > 0, row["depth"] == WALL
    np.testing.assert_array_equal(row["flow_valid"], plate | wall)
    np.testing.assert_allclose(row["flow"][plate], [[1, 0]] * 64, atol=1e-5)
    np.testing.assert_allclose(row["flow"][wall], [[-0.3, 0]] * wall.sum(), atol=1e-5)
    np.testing.assert_allclose(row["scene_flow"][plate], [[0.1, 0, 0]] * 64, atol=1e-6)
    assert np.argwhere(row["flow_occluded"]).tolist() == [[y, 12] for y in range(8, 16)]


def test_an_orthographic_camera_and_a_longer_stride(tmp_path):
    lens = {"projection": "orthographic", "fx": 10.0, "fy": 10.0}
    frames = [(row := frame(at, 0.1 * at)) | {"camera": row["camera"] | lens} for at in range(3)]
    row = first(tmp_path, *frames, stride=2)
    np.testing.assert_allclose(row["flow"][12, [6, 20]], [[2, 0], [-2, 0]], atol=1e-5)
    assert np.flatnonzero(row["flow_occluded"][12]).tolist() == [0, 1, 12, 13, 14, 15]


NO_POSE = {"camera": frame(0)["camera"] | {"position": None, "rotation": None}}
OTHER_SIZE = {"depth": np.full((12, 16), WALL, np.float32), "instance": np.zeros((12, 16), np.int32)}


@pytest.mark.parametrize(
    ("frames", "settings", "expected"),
    [
        ([frame(0), frame(1)], {}, (1, 1)),
        ([frame(0), frame(2)], {}, (0, 0)),
        ([frame(0), frame(1, sequence=1)], {}, (0, 0)),
        ([frame(0), frame(1, sensor="other")], {}, (0, 0)),
        ([frame(0), frame(1, depth=None)], {}, (0, 0)),
        ([frame(0), frame(1, **OTHER_SIZE)], {}, (0, 0)),
        ([frame(0), frame(1, camera=None, depth=None)], {}, (0, 0)),
        ([frame(0, **NO_POSE), frame(1)], {}, (1, 0)),
        ([frame(0), frame(1, boxes3d=None)], {}, (0, 1)),
        ([frame(0, boxes3d=[]), frame(1)], {"static": "unboxed"}, (0, 1)),
        ([frame(0, boxes3d=[]), frame(0, step=1, boxes3d=[])], {}, (0, 1)),
        ([frame(0, boxes3d=[]), frame(0, step=1, boxes3d=[])], {"static": "unboxed"}, (1, 1)),
        ([frame(0, boxes3d=None), frame(1, boxes3d=None), frame(2)], {"static": "unboxed"}, (0, 1)),
        ([frame(0, keypoints=[]), with_joints(frame(1))], {}, (0, 1)),
        ([frame(0), frame(1, boxes3d=frame(1)["boxes3d"] * 2)], {}, (0, 1)),
        ([frame(0), with_box(frame(1), size=[0.9, 0.8, 0.01])], {}, (0, 1)),
        ([frame(0), with_box(frame(1), label_id=2, label="person")], {}, (0, 1)),
        ([frame(0), with_box(frame(1), rotation=None)], {}, (0, 1)),
        ([frame(0), frame(1)], {"deforming": "Plate"}, (0, 1)),
        ([frame(0), frame(1)], {"deforming": "person"}, (1, 1)),
        ([frame(0), frame(1)], {"static": "none"}, (1, 0)),
        ([with_joints(frame(0)), with_joints(frame(1))], {}, (1, 1)),
        ([with_joints(frame(0)), with_joints(frame(1), lift=0.05)], {}, (0, 1)),
        ([with_joints(frame(0), in_3d=False), with_joints(frame(1), in_3d=False)], {}, (0, 1)),
        # The plate is taken to stand still, but the next depth shows the wall where it was.
        ([frame(0), frame(5, step=1)], {"static": "all"}, (0, 1)),
    ],
)
def test_motion_that_cannot_be_known_is_not_valid(frames, settings, expected, tmp_path):
    row = first(tmp_path, *frames, **settings)
    assert shares(row) == expected
    assert not any(row[name][~row["flow_valid"]].any() for name in RESULTS)


@pytest.mark.parametrize("lacking", ["depth", "instance"])
def test_a_capture_without_depth_or_a_mask_has_a_null(lacking, tmp_path):
    row = first(tmp_path, frame(0, **{lacking: None}), frame(1))
    assert [row[name] for name in RESULTS] == [None] * 4


def test_bops_objects_are_matched_only_if_alone_in_their_class(tmp_path):
    def twins(row):
        return row | {"boxes3d": [*row["boxes3d"], row["boxes3d"][0] | {"instance_id": 8, "translation": [0, 0, 99]}]}

    for frames, expected in ([frame(0), frame(1)], 1), ([twins(frame(0)), twins(frame(1))], 0):
        export = gtpipe.convert(written(fresh(tmp_path), frames, LABELS), fresh(tmp_path), to="bop").destination
        assert shares(run(export, FLOW)[0])[0] == expected


@pytest.mark.slow
def test_no_choice_of_rows_merge_split_or_shard_changes_a_row(tmp_path):
    frames = [frame(at % 9, step=at) for at in range(40)]  # a shard has 32 rows
    source = written(tmp_path / "data", frames, LABELS)
    other = written(tmp_path / "other", [frame(5, run="a", step=0)], LABELS)

    def by_step(rows):
        return {row["step"]: [row[name] for name in RESULTS] for row in rows if row["run"] == "run"}

    def flows(source, *steps, **options):
        return by_step(rows_of(processed(source, tmp_path, [*steps, FLOW], **options)))

    whole = flows(source)
    assert whole[31] == whole[31 - 9] != whole[39] and len(whole) == 40
    some = gtpipe.open(source).where("step IN (3, 31)")
    chosen = {at: whole[at] for at in (3, 31)}
    assert flows(some) == flows(source, where="step IN (3, 31)") == flows([other, some]) == chosen
    assert flows([other, source]) == flows(source, split="train=0.5,val=0.5", split_by="time") | whole == whole
    assert all(row["flow"][8, :, 0].max() == pytest.approx(2) for row in run(some, FLOW))


def test_earlier_steps_on_labels_and_depth_do_not_change_it(tmp_path):
    source = written(tmp_path / "data", [frame(0), frame(1, 0.1)], LABELS)
    earlier = step("filter_objects", exclude="plate"), step("depth_noise"), step("axes", to="opencv")
    after, before = run(source, *earlier, FLOW)[0], run(source, FLOW, *earlier)[0]
    for name in RESULTS:
        np.testing.assert_array_equal(after[name], before[name])
    assert shares(after | {"instance": frame(0)["instance"]}) == (1, 1)


@pytest.mark.parametrize("moves", [[step("flip")], [step("rotate90"), step("resize", width=48, height=64)]])
def test_its_results_follow_steps_as_if_the_moved_frames_were_the_source(moves, tmp_path):
    source = written(tmp_path / "data", [frame(0), frame(1, 0.1)], LABELS)
    followed, made = run(source, FLOW, *moves)[0], run(processed(source, tmp_path, moves), FLOW)[0]
    assert np.abs(made["flow"]).max() > 0.99
    for name in "flow", "scene_flow", "flow_valid":
        np.testing.assert_allclose(followed[name], made[name], atol=1e-5)


def test_keeping_the_flow_keeps_its_validity(tmp_path):
    source = written(tmp_path / "data", [frame(0), frame(1)], LABELS)
    steps = [step("optical_flow", to="previous"), step("rename", input="backward_flow_valid", output="known")]
    result = gtpipe.process(source, tmp_path / "out", {"keep": ["backward_flow"], "step": steps}, backend="cpu")
    assert [row["known"].numpy().any() for row in gtpipe.open(result.destination)] == [False, True]
    assert any("no flow" in note and note.endswith(": 1.") for note in result.notes)


@pytest.mark.parametrize("name", GEOMETRIC | CAMERAS)
def test_it_is_refused_after_a_geometric_step(name, stored):
    with pytest.raises(PipelineError, match=rf"step 2 \(optical_flow\).*before step 1 \({name}\)"):
        gtpipe.batches(stored, [*busy(random.Random(0), [name]), FLOW])


@pytest.mark.parametrize("name", [*MIXING, "level_camera"])
def test_it_is_refused_with_a_step_that_gives_each_capture_its_own_view(name, stored):
    [other] = busy(random.Random(0), [name])
    for steps in [other, FLOW], [FLOW, other]:
        for column in RESULTS[:2]:
            with pytest.raises(PipelineError, match=name):
                gtpipe.batches(stored, steps, columns=["rgb", column])


@pytest.mark.parametrize(
    ("erasing", "static"), [({"mask_fill": 255}, "background"), ({"labels": "keep"}, "background"), ({}, "none")]
)
def test_erased_parts_of_an_object_never_get_the_flow_of_the_background(erasing, static, tmp_path):
    erased = step("random_erasing", area=0.75, ratio=4 / 3, **erasing)
    source = processed(written(tmp_path / "data", [frame(0), frame(1)], LABELS), tmp_path, [erased])
    row, is_plate = run(source, FLOW | {"static": static})[0], frame(0)["instance"] > 0
    assert row["flow_valid"][is_plate].all() == ("labels" in erasing)
    np.testing.assert_allclose(row["flow"][is_plate & row["flow_valid"], 0], 2, atol=1e-4)


@pytest.mark.parametrize(
    ("earlier", "words"),
    [
        (step("random_flip"), "no longer show one scene"),
        (step("filter_objects", min_pixels=99), "pass for the background"),
        (step("random_erasing"), "pass for the background"),
        ({"use": lambda boxes: [], "numpy": True, "input": "boxes2d"}, "pass for the background"),
        (step("depth_noise"), "not the true one"),
        (step("drop", input="instance"), "static = 'all'"),
    ],
)
def test_a_dataset_that_has_lost_the_truth_is_refused(earlier, words, tmp_path):
    source = processed(written(tmp_path / "data", [frame(0), frame(1)], LABELS), tmp_path, [earlier])
    with pytest.raises(PipelineError, match=words):
        gtpipe.batches(source, [FLOW])
