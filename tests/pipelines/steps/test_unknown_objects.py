"""What a filter cannot test does not pass unasked, and a row's objects do not depend on the other rows."""

import numpy as np
import pytest
from rows import boxes_by_id
from small_runs import Rectangle, write_solo
from stepping import by_id, run, step

import gtpipe
from gtpipe.errors import DataError, PipelineError

ALL = ["boxes", "boxes3d", "keypoints", "instance", "semantic", "info"]
CROP = step("crop", width=32, height=40)


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    return write_solo(tmp_path_factory.mktemp("full") / "full", ALL, sequences=1)


def own_rows(sources, *steps, columns):
    return [row for row in run(sources, *steps, columns=["run", *columns]) if row["run"] == "part"]


@pytest.mark.parametrize("settings", [{"min_pixels": 200}, {"max_distance": 2.5}])
def test_a_run_that_cannot_be_tested_is_refused_alone_and_merged(full, tmp_path, settings):
    part = write_solo(tmp_path / "part", ["boxes"], sequences=1)
    for sources, error in ((part, PipelineError), ([full, part], DataError)):
        with pytest.raises(error, match="unknown = 'keep' or 'drop'"):
            run(sources, step("filter_objects", **settings), columns="boxes2d")


@pytest.mark.parametrize(("unknown", "kept"), [("keep", {1}), ("drop", set())])
def test_without_a_mask_a_small_box_fails_and_the_others_are_counted(full, tmp_path, unknown, kept):
    part = write_solo(tmp_path / "part", ["boxes", "semantic"], sequences=3)  # boxes of 240 and 180 pixels
    test = step("filter_objects", min_pixels=200, unknown=unknown)
    for at, sources in enumerate((part, [full, part])):
        assert [set(by_id(row["boxes2d"])) for row in own_rows(sources, test, columns=["boxes2d"])] == [kept] * 3
        notes = gtpipe.process(sources, tmp_path / str(at), [test], backend="cpu").notes
        assert any("could not test" in note and note.endswith(": 3.") for note in notes)


def test_visibility_after_a_saved_crop(stored, tmp_path):
    pipeline = {"keep": ["boxes2d", "occlusion"], "step": [step("crop", x=96, width=60, height=144)]}
    saved = gtpipe.process(stored, tmp_path / "saved", pipeline, backend="cpu").destination
    with pytest.raises(DataError, match="after a saved crop"):
        run(saved, step("filter_objects", min_visibility=0.5))
    assert run(saved, step("filter_objects", min_visibility=0.5, unknown="keep")) == run(saved)
    assert not any(row["boxes2d"] for row in run(saved, step("filter_objects", min_visibility=0.5, unknown="drop")))


def test_a_semantic_mask_is_not_left_stale_by_a_merge(full, tmp_path):
    part = write_solo(tmp_path / "part", ["boxes", "semantic"], sequences=1)
    for sources, error in ((part, PipelineError), ([full, part], DataError)):
        with pytest.raises(error, match="without an instance mask"):
            run(sources, step("filter_objects", min_width=15), columns="semantic")
        mask = own_rows(sources, step("filter_objects", exclude="cone"), columns=["semantic"])[0]["semantic"]
        assert np.count_nonzero(mask) == 20 * 12  # the crate


@pytest.mark.parametrize(("labeler", "column"), [("boxes3d", "boxes3d"), ("boxes", "boxes2d"), ("keypoints",) * 2])
def test_objects_leave_a_merged_row_as_they_do_alone(full, tmp_path, labeler, column):
    part = write_solo(tmp_path / "part", [labeler], sequences=1)
    steps = CROP, step("pad", right=40), step("affine", angle=20)
    alone, merged = (own_rows(sources, *steps, columns=[column]) for sources in (part, [full, part]))
    labels = dict.fromkeys(["label_id", "label"])
    assert [each | labels for each in merged[0][column]] == [each | labels for each in alone[0][column]]
    assert set(by_id(alone[0][column])) == {1}


def test_the_mask_measures_boxes_even_if_it_was_not_opened(full):
    turn = step("affine", angle=20)
    opened = run(gtpipe.open(full, columns=["boxes2d"]), turn)[0]["boxes2d"]
    assert opened == run(full, turn, columns="boxes2d")[0]["boxes2d"]
    assert opened != run(full, step("drop", input="instance"), turn, columns="boxes2d")[0]["boxes2d"]


def test_a_capture_without_lists_has_no_count_and_no_heatmaps(full, tmp_path):
    sources = [full, write_solo(tmp_path / "part", ["semantic"], sequences=1)]
    assert [row["run"] for row in run(sources, step("filter_frames", max_objects=5), columns="run")] == ["full"]
    assert [row["heatmaps"] is None for row in run(sources, step("keypoint_heatmaps"), columns="heatmaps")] == [
        False,
        True,
    ]


def test_a_mask_of_half_the_resolution_gives_boxes_in_the_frame(tmp_path):
    mask = np.zeros((24, 32), np.int32)
    mask[4:10, 6:14] = 1
    row = {"rgb": np.zeros((48, 64, 3), np.uint8), "instance": mask, "instances": [{"instance_id": 1}]}
    source = gtpipe.write(tmp_path / "in", [row], kinds={name: name for name in row}).destination
    assert boxes_by_id(run(source, step("boxes_from_mask"), columns="boxes2d")[0]["boxes2d"]) == {1: (12, 8, 16, 12)}


@pytest.mark.parametrize("labelers", [["boxes"], ["boxes", "semantic"], ["boxes", "instance"], ["boxes", "info"]])
def test_the_cleaning_example_removes_a_speck_whatever_the_labelers(feed, tmp_path, labelers):
    scene = [Rectangle(1, "crate", (4, 4, 6, 6)), Rectangle(2, "cone", (30, 30, 3, 3))]
    source = write_solo(tmp_path / "run", labelers, sequences=1, scene=lambda _: scene)
    saved = gtpipe.process(source, tmp_path / "out", feed.parent / "clean.toml", backend="cpu").destination
    assert set(by_id(gtpipe.open(saved)[0]["boxes2d"])) == {1}


@pytest.mark.filterwarnings("ignore::gtpipe.GtpipeWarning")
def test_the_cleaning_example_keeps_the_groceries_that_can_be_seen(real_data, feed):
    source = gtpipe.open(real_data / "solo-groceries")
    batch, removed = next(gtpipe.batches(source, feed.parent / "clean.toml", 2, columns="boxes2d")), []
    for row, kept in zip(source, batch["boxes2d"], strict=True):
        removed += [(row["instance"].numpy() == id_).sum() for id_ in by_id(row["boxes2d"]).keys() - by_id(kept)]
    assert removed and max(removed) < 16


def test_a_filter_does_not_need_the_3d_boxes_to_follow(full):
    squeezed_and_turned = step("resize", width=20, height=48), step("affine", angle=30)
    rows = run(full, *squeezed_and_turned, step("filter_objects", min_width=2), columns="boxes2d")
    assert set(by_id(rows[0]["boxes2d"])) == {1, 2}


def test_an_object_whose_joints_can_be_seen_is_not_taken_for_hidden(tmp_path):
    def unlist_the_cone(frame):
        frame.record("instance")["instances"].pop()

    for labeler, column, kept in (("keypoints", "keypoints", {1, 2}), ("boxes3d", "boxes3d", {1})):
        source = write_solo(tmp_path / labeler, [labeler, "instance"], sequences=1, edit=unlist_the_cone)
        assert set(by_id(run(source, step("filter_objects", min_pixels=1), columns=column)[0][column])) == kept


@pytest.mark.parametrize("labelers", [["boxes"], ["boxes", "info"], ["boxes", "instance"]])
def test_the_cleaning_example_removes_a_speck_from_the_semantic_mask_too(feed, tmp_path, labelers):
    """The cone's speck lies in the box of the crate, and the crate's speck apart from it."""
    crate = Rectangle(1, "crate", (4, 4, 9, 9))
    scene = [crate, Rectangle(2, "cone", (6, 6, 1, 1), depth=1.0), Rectangle(3, "crate", (30, 30, 1, 1))]
    source = write_solo(
        tmp_path / "run", [*labelers, "semantic"], sequences=2, scene=lambda at: [crate] if at else scene
    )
    saved = gtpipe.process(source, tmp_path / "out", feed.parent / "clean.toml", backend="cpu").destination
    expected = np.zeros((2, 48, 64), bool)
    expected[:, 4:13, 4:13], expected[0, 6, 6] = True, False
    np.testing.assert_array_equal([row["semantic"] != 0 for row in run(saved)], expected)
