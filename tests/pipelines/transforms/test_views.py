"""Rows with two cameras, and columns that a step leaves where they are."""

import numpy as np
import pytest
from rows import boxes_by_id
from small_runs import write_solo
from stepping import run, step

import gtpipe
from gtpipe.errors import PipelineError

CROP = step("crop", width=32, height=40)
CAMERA = {"fx": 50.0, "fy": 50.0, "position": [0, 0, 0], "rotation": [0, 0, 0, 1], "projection": "perspective"}
# The same ids are other objects in each view.
PLACES = {"a": {1: (2, 4, 10, 10), 2: (40, 4, 3, 3)}, "b": {1: (50, 20, 4, 4), 2: (24, 30, 16, 8)}}
WIDTHS = {"a": 64, "b": 80}


def stereo(folder, names=("instance_{}", "boxes_{}", "camera_{}"), widths=WIDTHS):
    row, kinds = {}, {}
    for at, (view, places) in enumerate(PLACES.items()):
        mask, boxes = np.zeros((48, widths[view]), np.int32), []
        for id_, (x, y, width, height) in places.items():
            mask[y : y + height, x : x + width] = id_
            label = {"label_id": 1 + (id_ + at) % 2, "label": ("crate", "cone")[(id_ + at) % 2]}
            boxes.append({"instance_id": id_, **label, "x": x, "y": y, "width": width, "height": height})
        camera = CAMERA | {"width": widths[view], "height": 48, "cx": widths[view] / 2, "cy": 24.0}
        own = [name.format(view, at + 5) for name in names]
        row |= dict(zip(own, (mask, boxes, camera), strict=True))
        kinds |= dict(zip(own, ("instance", "boxes2d", "camera"), strict=True))
    labels = {name: {1: "crate", 2: "cone"} for name, kind in kinds.items() if kind == "boxes2d"}
    return gtpipe.write(folder / "stereo", [row], kinds=kinds, labels=labels).destination


def boxes(row):
    return [boxes_by_id(row[f"boxes_{view}"]) for view in PLACES]


def test_each_list_is_measured_on_its_own_mask(tmp_path):
    assert boxes(run(stereo(tmp_path), CROP)[0]) == [{1: (2, 4, 10, 10)}, {2: (24, 30, 8, 8)}]


def test_each_column_follows_the_frame_of_its_own_camera(tmp_path):
    row = run(stereo(tmp_path), step("flip"), step("resize", width=32, height=48))[0]
    assert boxes(row)[0][1] == (26, 4, 5, 10) and boxes(row)[1][2] == pytest.approx((16, 30, 6.4, 8))
    assert (row["camera_a"]["fx"], row["camera_b"]["fx"]) == (25, 20)
    assert (row["instance_b"][30:38, 16:22] == 2).all()


@pytest.mark.parametrize(
    ("steps", "kept"),
    [([step("filter_objects", min_pixels=20)], [{1}, {2}]), ([step("remap_labels", drop="crate")], [{1}, {2}])],
)
def test_an_object_is_removed_from_its_own_view_only(tmp_path, steps, kept):
    row = run(stereo(tmp_path), *steps)[0]
    assert list(map(set, boxes(row))) == [set(np.unique(row[f"instance_{view}"])) - {0} for view in PLACES] == kept


@pytest.mark.parametrize(
    "each", [CROP, step("filter_objects", min_pixels=20), step("crop_objects", width=8, height=8, input="found5")]
)
def test_what_depends_on_an_unknown_link_is_refused(tmp_path, each):
    source = stereo(tmp_path, ("instance_{}", "found{1}", "camera_{}"), {"a": 64, "b": 64})
    with pytest.raises(PipelineError, match="Nothing says which"):
        run(source, each)
    assert boxes_by_id(run(source, step("flip"))[0]["found6"])[1] == (10, 20, 4, 4)


def test_a_whole_view_may_be_left(tmp_path):
    source, other = stereo(tmp_path), ["instance_b", "boxes_b", "camera_b"]
    assert boxes(run(source, CROP | {"leave": other})[0]) == [{1: (2, 4, 10, 10)}, PLACES["b"]]
    with pytest.raises(PipelineError, match="'instance_b' is not known to be of their camera"):
        run(source, step("crop_objects", width=8, height=8, input="boxes_a"))


@pytest.mark.parametrize(
    ("steps", "to"),
    [
        ([step("affine", shear=20, leave=["camera", "boxes3d"])], "bop"),
        ([CROP | {"leave": "depth"}, step("points"), step("drop", input="depth")], "arrow"),
        ([CROP | {"leave": "depth"}], "arrow"),
        ([step("flip", leave="rgb")], "yolo"),
    ],
)
def test_a_label_that_is_left_cannot_be_used_or_kept(tmp_path, steps, to):
    source = write_solo(tmp_path / "run", ["boxes", "boxes3d", "instance", "depth"], sequences=1)
    with pytest.raises(PipelineError, match="as it is, so it no longer fits"):
        gtpipe.process(source, tmp_path / "out", steps, to=to)


def test_a_spare_image_that_is_left_is_stored_as_a_plain_tensor(tmp_path):
    image = np.random.default_rng(0).integers(0, 255, (48, 64, 3), np.uint8)
    source = gtpipe.write(tmp_path / "in", [{"rgb": image, "whole": image}], kinds={"rgb": "rgb", "whole": "rgb"})
    saved = gtpipe.open(gtpipe.process(source.destination, tmp_path / "out", [CROP | {"leave": "whole"}]).destination)
    assert saved.schema["whole"].kind.name == "tensor"
    assert np.array_equal(saved[0]["whole"], image) and np.array_equal(saved[0]["rgb"], image[:40, :32])


def two_box_columns(folder):
    """One mask, which has no list of its own, and a column of boxes for each of its two objects."""
    mask, row = np.zeros((48, 64), np.int32), {}
    for id_, (name, x, y) in enumerate([("crates", 20, 4), ("cones", 24, 30)], start=1):
        mask[y : y + 10, x : x + 16] = id_
        mask[y : y + 4, x : x + 12] = 0
        row[name] = [{"instance_id": id_, "label_id": id_, "label": name, "x": x, "y": y, "width": 16, "height": 10}]
    kinds = {"instance": "instance", "crates": "boxes2d", "cones": "boxes2d"}
    return gtpipe.write(folder / "two", [row | {"instance": mask}], kinds=kinds).destination


def test_a_mask_without_its_list_measures_every_column_of_boxes(tmp_path):
    source = two_box_columns(tmp_path)
    row = run(source, CROP)[0]
    assert (boxes_by_id(row["crates"]), boxes_by_id(row["cones"])) == ({1: (20, 8, 12, 6)}, {2: (24, 34, 8, 6)})
    row = run(source, CROP, step("filter_objects", min_pixels=50))[0]
    assert (len(row["crates"]), len(row["cones"]), set(np.unique(row["instance"]))) == (1, 0, {0, 1})


@pytest.mark.parametrize("each", [step("semantic_from_instance"), step("boxes_from_mask", output="all")])
def test_no_column_of_boxes_stands_for_all_the_objects_of_a_mask(tmp_path, each):
    with pytest.raises(PipelineError, match="Several columns fit: crates, cones"):
        run(two_box_columns(tmp_path), each)
