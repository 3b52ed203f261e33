"""An object that the mask paints and lists is never background, whichever columns are kept."""

import numpy as np
import pytest
from rows import boxes_by_id
from small_runs import crate_and_cone, truck_with_cargo, write_solo
from stepping import run, step

import gtpipe
from gtpipe.pipelines.plan.pipeline import load_pipeline
from gtpipe.pipelines.plan.plan import Plan

BOXES = [{each.instance_id: each.box for each in crate_and_cone(number)} for number in range(3)]


def lose_boxes(frame):
    """The first frame keeps both boxes, the second one, and the third none."""
    del frame.record("boxes")["values"][: frame.number]


@pytest.fixture(scope="module", params=[["boxes", "instance"], ["boxes", "instance", "info"]])
def source(request, tmp_path_factory):
    return write_solo(tmp_path_factory.mktemp("missing") / "run", request.param, edit=lose_boxes)


def boxes_of(rows):
    return [None if row["boxes2d"] is None else boxes_by_id(row["boxes2d"]) for row in rows]


def test_boxes_that_are_kept_without_their_mask_are_complete(source, tmp_path):
    result = gtpipe.process(source, tmp_path / "out", {"keep": ["rgb", "boxes2d"]}, backend="cpu")
    saved = gtpipe.open(result.destination)
    assert boxes_of(saved) == BOXES
    assert [(box["label_id"], box["label"]) for box in saved[2]["boxes2d"]] == [
        (box["label_id"], box["label"]) for box in saved[0]["boxes2d"]
    ]
    assert "Boxes that 'boxes2d' lacked, and that the instance mask gave: 3." in result.notes
    assert boxes_of(run(gtpipe.open(source, columns=["boxes2d"]))) == BOXES


def test_steps_see_every_object(source):
    assert boxes_of(run(source, step("boxes_from_mask"), columns="boxes2d")) == BOXES
    assert [row["object"] for row in run(source, step("crop_objects", width=8, height=8), columns="object")] == [
        1,
        2,
    ] * 3
    planes = [row["masks"] for row in run(source, step("instance_masks", count=2), columns="masks")]
    assert np.sort(np.sum(planes, axis=(2, 3))).tolist() == [[10 * 18, 20 * 12]] * 3


@pytest.mark.parametrize("example", ["feed", "detection"])
def test_the_examples_keep_every_object(source, feed, tmp_path, example):
    pipeline, whole = feed.with_name(f"{example}.toml"), write_solo(tmp_path / "run")
    found, expected = (next(gtpipe.batches(each, pipeline, 3, columns="boxes2d", epoch=0)) for each in (source, whole))
    assert list(map(boxes_by_id, found["boxes2d"])) == list(map(boxes_by_id, expected["boxes2d"]))


def test_a_plain_copy_stays_as_it_was_stored(source, tmp_path):
    assert [len(row["boxes2d"]) for row in gtpipe.open(gtpipe.convert(source, tmp_path / "out").destination)] == [
        2,
        1,
        0,
    ]


def test_the_mask_is_not_read_for_captures_that_have_their_boxes(source):
    assert "instance" not in Plan(load_pipeline({"keep": "boxes2d"}), gtpipe.open(source).schema).reads


def test_a_parents_new_box_takes_in_its_children(tmp_path):
    source = write_solo(tmp_path / "run", sequences=2, scene=truck_with_cargo, edit=lose_boxes)
    assert boxes_of(run(source, step("drop", input="instance"), columns="boxes2d"))[1][1] == (12, 10, 38, 22)


def test_an_object_that_no_mask_shows_makes_the_boxes_unknown(tmp_path):
    source = write_solo(tmp_path / "run", ["boxes", "info"], edit=lose_boxes)
    assert boxes_of(run(source, step("drop", input="instances"), columns="boxes2d")) == [BOXES[0], None, None]
