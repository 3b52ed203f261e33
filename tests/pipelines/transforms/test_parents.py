"""A parent's box goes around its children too, whatever the steps."""

import json

import numpy as np
import pytest
from rows import boxes_by_id
from small_runs import Rectangle, truck_with_cargo, write_solo
from stepping import by_id, run, step

import gtpipe
from gtpipe.pipelines.plan.pipeline import load_pipeline
from gtpipe.pipelines.plan.plan import Plan
from gtpipe.pipelines.transforms.mask_statistics import MaskStatistics

TRUCK = 1
CROP = step("crop", x=4, y=2, width=56, height=40)
TURN = step("affine", angle=30)
COLUMNS = ["instance", "boxes2d"]


def extent(is_inside):
    rows, columns = np.nonzero(is_inside)
    return columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1


def box_after(source, *steps):
    return boxes_by_id(run(source, *steps, columns=COLUMNS)[0]["boxes2d"]).get(TRUCK)


def family(tmp_path, labelers=("boxes", "instance", "info"), scene=truck_with_cargo, **options):
    return write_solo(tmp_path / "run", labelers, sequences=1, scene=scene, **options)


@pytest.fixture(params=["listed", "in unlisted colours"])
def truck(request, tmp_path):
    return family(tmp_path) if request.param == "listed" else family(tmp_path, labels={"truck": 4})


@pytest.mark.parametrize("steps", [[CROP], [TURN], [step("resize", scale=0.7), step("boxes_from_mask")]])
def test_a_parent_is_measured_with_its_children(truck, backend, steps):
    row = run(truck, *steps, columns=COLUMNS, backend=backend)[0]
    assert boxes_by_id(row["boxes2d"])[TRUCK] == extent(row["instance"] != 0)


def test_a_parent_stays_while_a_child_is_in_the_frame(truck):
    row = run(truck, step("crop", x=41, width=20, height=48), columns=[*COLUMNS, "instances"])[0]
    assert boxes_by_id(row["boxes2d"])[TRUCK] == (1, 10, 8, 14)
    assert by_id(row["instances"])[TRUCK]["visible_pixels"] == 0
    assert box_after(truck, step("crop", x=12, y=10, width=8, height=6)) is None  # a corner of its box that is empty


@pytest.mark.parametrize(("least", "stays"), [(160 + 100 + 112, True), (160 + 100 + 112 + 1, False)])
def test_min_pixels_counts_the_children(truck, least, stays):
    assert (box_after(truck, step("filter_objects", min_pixels=least)) == (12, 10, 38, 22)) == stays


def test_min_pixels_adds_up_the_sources_counts_where_there_is_no_mask(tmp_path):
    source = family(tmp_path, ["boxes", "info"])
    for least, kept in ((372, {TRUCK}), (373, set())):
        assert set(by_id(run(source, step("filter_objects", min_pixels=least))[0]["boxes2d"])) == kept


def test_with_no_list_of_children_a_larger_box_is_moved_and_clipped(tmp_path):
    source = family(tmp_path, ["boxes", "instance"])
    assert box_after(source, CROP) == (8, 8, 38, 22)
    assert box_after(source, step("crop", x=41, width=20, height=48)) == (0, 10, 9, 22)
    assert box_after(source, step("resize", scale=0.5), step("boxes_from_mask")) == (6, 5, 19, 11)
    assert box_after(source, step("filter_objects", min_pixels=300)) == (12, 10, 38, 22)
    assert box_after(source, step("filter_objects", min_pixels=300, unknown="drop")) is None
    assert box_after(source, step("filter_objects", min_pixels=38 * 22 + 1)) is None
    row = run(source, TURN, columns=COLUMNS)[0]
    assert boxes_by_id(row["boxes2d"])[2] == extent(row["instance"] == 2)


def test_a_child_that_is_filtered_out_still_lies_in_its_parents_box(tmp_path):
    source, unloaded = family(tmp_path), step("filter_objects", exclude="barrel")
    assert (
        box_after(source, unloaded, CROP)
        == box_after(source, CROP, unloaded, step("boxes_from_mask"))
        == (8, 8, 38, 22)
    )
    saved = gtpipe.process(source, tmp_path / "saved", [unloaded], backend="cpu").destination
    assert box_after(saved, CROP) == (8, 8, 38, 22)


def test_a_copy_without_the_list_of_children_does_not_shrink_the_parent(tmp_path):
    saved = gtpipe.process(family(tmp_path), tmp_path / "saved", [step("drop", input="hierarchy")]).destination
    assert box_after(saved, CROP) == (8, 8, 38, 22)


def test_a_parent_that_has_no_pixels_of_its_own_and_grandchildren(tmp_path):
    def scene(number):
        truck, crate, barrel = truck_with_cargo(number)
        return [truck, crate, Rectangle(3, "barrel", barrel.box, parent=2), Rectangle(4, "cone", truck.box, depth=1.0)]

    def list_the_truck(frame):
        box = {"instanceId": TRUCK, "labelId": 4, "labelName": "truck", "origin": [12, 10], "dimension": [38, 18]}
        frame.record("boxes")["values"].append(box)
        info = frame.record("info")["values"]
        info.append(info[0] | {"instanceId": TRUCK, "labelId": 4, "visiblePixels": 0, "childrenInstanceIds": [2]})
        info[-1] |= {"color": [1, 2, 3, 255], "parentInstanceId": -1}

    source = family(tmp_path, scene=scene, edit=list_the_truck)
    row = run(source, TURN, step("filter_objects", min_pixels=150), columns=COLUMNS)[0]
    turned = run(source, TURN, columns=COLUMNS)[0]["instance"]
    assert boxes_by_id(row["boxes2d"])[TRUCK] == extent(np.isin(turned, [2, 3]))


def test_a_child_that_its_parents_box_leaves_out_is_not_added_to_it(tmp_path):
    def own_pixels(frame):
        frame.record("boxes")["values"][0] |= {"origin": [24, 22], "dimension": [16, 10]}

    assert box_after(family(tmp_path, edit=own_pixels), CROP) == (20, 20, 16, 10)


def test_new_boxes_and_a_crop_of_one_object_take_in_the_children(tmp_path):
    source = family(tmp_path)
    assert box_after(source, step("drop", input="boxes2d"), step("boxes_from_mask")) == (12, 10, 38, 22)
    alone = step("crop_objects", width=38, height=22, margin=0, alone=True)
    assert box_after(source, alone) == (0, 0, 38, 22)
    shown = [set(np.unique(row["instance"])) - {0} for row in run(source, alone, columns=COLUMNS)]
    assert shown == [{1, 2, 3}, {2}, {3}]


def test_boxes_that_are_known_to_be_tight_are_not_checked(tmp_path, feed):
    source = write_solo(tmp_path / "run")
    assert gtpipe.open(source).schema["boxes2d"].tight
    graph = Plan(load_pipeline(feed), gtpipe.open(source).schema).usual.passes[-1].graph
    assert sum(host.function is MaskStatistics for host in graph.hosts) == 1


@pytest.mark.parametrize("count", [{}, {"count": 4}])
def test_a_parents_plane_takes_in_its_children(tmp_path, backend, count):
    source = write_solo(tmp_path / "run", sequences=2, scene=lambda at: truck_with_cargo(at)[:: -1 if at else 1])
    rows = run(source, step("instance_masks", **count), columns=["masks", "boxes2d"], backend=backend)
    for row in rows:
        areas = {box["instance_id"]: plane.sum() for box, plane in zip(row["boxes2d"], row["masks"], strict=False)}
        assert areas == {TRUCK: 160 + 100 + 112, 2: 100, 3: 112} and not row["masks"][3:].any()


def test_the_hierarchy_goes_wherever_the_mask_goes(tmp_path):
    source = family(tmp_path)
    saved = gtpipe.process(source, tmp_path / "saved", {"keep": ["rgb", *COLUMNS]}, backend="cpu").destination
    gtpipe.convert(saved, tmp_path / "coco", to="coco")
    annotations = json.loads(next((tmp_path / "coco").glob("annotations/instances*.json")).read_text())["annotations"]
    assert max(each["area"] for each in annotations) == 160 + 100 + 112
    assert "hierarchy" in run(gtpipe.open(source, columns=COLUMNS))[0]
    assert "hierarchy" not in run(gtpipe.open(source, columns=["boxes2d"]))[0]
