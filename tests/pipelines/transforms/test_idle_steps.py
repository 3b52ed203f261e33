"""A geometric step that changes no pixel of a row changes none of its labels."""

import pytest
from small_runs import HEIGHT, WIDTH, write_solo
from stepping import run, step

import gtpipe

FRAME = {"width": WIDTH, "height": HEIGHT}
RECORDS = ["boxes2d", "boxes3d", "keypoints", "instances", "occlusion", "camera"]
IDLE = [
    step("crop", **FRAME),
    step("center_crop", **FRAME),
    step("random_crop", **FRAME),
    step("random_resized_crop", **FRAME, area=1),
    step("resize", **FRAME),
    step("resize", scale=1),
    step("letterbox", **FRAME),
    step("pad", multiple_of=16),
    step("affine", angle=0),
    step("affine", angle=360),
    step("random_affine"),
    step("rotate90", turns=4),
    step("random_flip", probability=0),
]


@pytest.fixture(scope="module")
def untidy(tmp_path_factory):
    """Labels that any measuring would change: off the frame, unseen, inside the pixels, and miscounted."""

    def edit(frame):
        crate, cone = frame.record("boxes")["values"]
        crate["dimension"] = [7.3, 5.1]
        frame.record("boxes")["values"].append(cone | {"instanceId": 7, "origin": [-20.1, 5.0]})
        frame.record("instance")["instances"].append({"instanceId": 8, "labelId": 1, "color": [9, 9, 9, 255]})
        frame.record("info")["values"][0]["visiblePixels"] = 5
        frame.record("keypoints")["values"][0]["keypoints"][0]["location"] = [-3.0, 70.0]
        shares = {"instanceId": 1, "percentVisible": 0.5, "percentInFrame": 1.0, "visibilityInFrame": 0.5}
        kind = "type.unity.com/unity.solo.OcclusionMetric"
        frame.metrics.append({"@type": kind, "id": "occlusion", "sensorId": "camera", "values": [shares]})

    labelers = ["boxes", "boxes3d", "keypoints", "instance", "info"]
    return write_solo(tmp_path_factory.mktemp("untidy") / "run", labelers, sequences=8, edit=edit)


@pytest.mark.parametrize("idle", IDLE, ids=lambda each: each["use"])
def test_every_label_and_declaration_stays(untidy, idle):
    unmovable = step("project_boxes3d")
    names = [*RECORDS, "projected_boxes"]
    assert run(untidy, unmovable, idle, columns=names) == run(untidy, unmovable, columns=names)
    assert gtpipe.batches(untidy, [unmovable, idle]).schema == gtpipe.batches(untidy, [unmovable]).schema


def test_it_changes_nothing_after_another_step_either(untidy):
    smaller, whole = step("resize", scale=0.5), step("crop", width=WIDTH // 2, height=HEIGHT // 2)
    visible = step("filter_objects", min_visibility=0.4)
    assert run(untidy, smaller, whole, visible, columns=RECORDS) == run(untidy, smaller, visible, columns=RECORDS)


def test_a_flip_that_is_not_drawn(untidy):
    rows = [run(untidy, *steps, columns=RECORDS, size=8) for steps in ([], [step("flip")], [step("random_flip")])]
    assert {(drawn == old, drawn == flipped) for old, flipped, drawn in zip(*rows, strict=True)} == {
        (True, False),
        (False, True),
    }


def test_a_crop_is_whole_for_some_rows_only(untidy):
    crop = step("random_resized_crop", **FRAME, area=[0.97, 1], ratio=WIDTH / HEIGHT)
    pairs = [
        pair
        for seed in range(3)
        for pair in zip(
            run(untidy, columns=RECORDS), run(untidy, crop, columns=RECORDS, size=8, seed=seed), strict=True
        )
    ]
    whole = [old["camera"] == new["camera"] for old, new in pairs]
    assert 0 < sum(whole) < len(whole)
    for (old, new), is_whole in zip(pairs, whole, strict=True):
        assert new == old if is_whole else new["occlusion"][0]["percent_visible"] is None
