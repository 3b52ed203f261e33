"""Real output of Replicator, BlenderProc and Kubric. The numbers were worked out from the files with NumPy alone."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
from law_backend import on_references  # noqa: F401
from PIL import Image
from rows import boxes_by_id, extents
from surfaces import beyond, beyond_own_boxes, carried, in_world, points_of, rotated

import gtpipe

DATA = Path(__file__).parents[4] / "shared/data/other"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="needs the samples beside the clone")


@functools.cache
def sample(name):
    if name == "blenderproc_hdf5":
        pytest.importorskip("h5py")
    return list(gtpipe.open(DATA / name))


def prims(row):
    return {each["prim_path"]: each["instanceId"] for each in row["metrics"][0]["values"]}


def by_id(objects):
    return {each["instance_id"]: each for each in objects}


def cardboard_box(row):
    return prims(row)["/Root/Box_13074/SM_CardBoxC_01/SM_CardBoxC_01"]


def directions(row):
    return (row["normal"].numpy() * 2 - 1) * [1, 1, -1]


def test_replicator_range_gets_its_near_plane():
    [row] = sample("replicator_pallets")
    camera, stored = row["camera"], np.load(DATA / "replicator_pallets/distance_to_camera_0000.npy")
    assert (camera["fx"], camera["fy"], camera["cx"], camera["cy"]) == pytest.approx(
        (1108.51, 1108.51, 640, 360), abs=0.005
    )
    assert camera["position"] == pytest.approx([0, 0.45, -3.00757], abs=1e-5)
    points = points_of(row)
    uncorrected = points * (stored / row["range"].numpy())[..., None]
    is_floor = np.abs(in_world(row, points)[..., 1]) < 1e-3
    assert is_floor.mean() > 0.2

    def floor_error(points):
        return np.median(np.abs(in_world(row, points[is_floor])[:, 1])) * 1000

    assert floor_error(points) < 0.0002
    assert floor_error(uncorrected) == pytest.approx(2.04, rel=0.1)
    assert floor_error(points_of(row, shift=-0.5)) == pytest.approx(0.96, rel=0.1)
    assert floor_error(points_of(row, is_range=False)) == pytest.approx(31, rel=0.15)

    box = by_id(row["boxes3d"])[cardboard_box(row)]
    is_inside = beyond(box, points) <= 0.0005
    assert is_inside.sum() == 25_760 and (beyond(box, uncorrected) <= 0.0005).sum() == 3
    assert extents(is_inside * 1)[1] == boxes_by_id(row["boxes2d"])[box["instance_id"]] == (671, 244, 234, 112)


def test_replicator_objects_are_joined_by_path_and_classes_by_name():
    [row] = sample("replicator_pallets")
    flat, solid = by_id(row["boxes2d"]), by_id(row["boxes3d"])
    assert (len(flat), len(solid)) == (571, 1983)
    assert all(
        (solid[id_]["label"], solid[id_]["label_id"]) == (each["label"], each["label_id"]) for id_, each in flat.items()
    )
    stated = [np.load(DATA / f"replicator_pallets/bounding_box_{name}_0000.npy") for name in ("2d_tight", "3d")]
    numbers = [dict(zip(ids, rows["semanticId"], strict=True)) for ids, rows in zip((flat, solid), stated, strict=True)]
    assert sum(numbers[0][id_] != numbers[1][id_] for id_ in flat) == 462
    assert np.isnan(stated[1]["occlusionRatio"]).sum() == 8
    assert row["occlusion"][0]["visibility_in_frame"] == pytest.approx(1 - 0.0765)

    sizes = np.array([each["size"] for each in solid.values()])
    assert (sizes.min(axis=1) < 1e-9).sum() == 49 and sizes.min() >= 0
    pallets = sizes[[each["label"] == "pallet" for each in solid.values()]]
    assert np.isclose(pallets, [1.213, 0.211, 1.003], atol=0.001).all(axis=1).any()
    [mirrored] = np.flatnonzero(np.linalg.det(stated[1]["transform"]) < 0)
    own = stated[1][mirrored]
    corner = np.array([own["x_max"], own["y_max"], own["z_max"], 1]) @ own["transform"]
    seen = rotated(row["camera"]["rotation"], corner[[0, 2, 1]] - row["camera"]["position"], -1)
    assert abs(beyond(row["boxes3d"][mirrored], seen)) < 1e-4


def test_replicator_with_depth_alone():
    rows = sample("replicator_depth_only")
    assert [list(row)[4:] for row in rows] == [["depth"]] * 2 and [row["step"] for row in rows] == [0, 1]
    stored = np.load(DATA / "replicator_depth_only/distance_to_image_plane_0001.npy")
    np.testing.assert_array_equal(rows[1]["depth"].numpy(), stored)


def test_blenderproc_has_integer_pixel_centres():
    row = sample("blenderproc_hdf5")[0]
    assert (row["camera"]["cx"], row["camera"]["cy"]) == pytest.approx((150.75, 126.25))
    is_floor, is_sky = row["instance"].numpy() == 1, row["instance"].numpy() == 0

    def floor_error(**options):
        return np.median(np.abs(in_world(row, points_of(row, **options)[is_floor])[:, 1])) * 1000

    assert floor_error() < 0.003 and floor_error(column="range") < 0.003
    assert floor_error(shift=0.5) == pytest.approx(1.6, rel=0.1)
    assert floor_error(is_range=True) == pytest.approx(29, rel=0.1)
    normal = np.median(row["normal"].numpy()[is_floor], axis=0)
    assert normal == pytest.approx([0.5, 0.984, 0.627], abs=0.001)
    assert rotated(row["camera"]["rotation"], (normal * 2 - 1) * [1, 1, -1]) == pytest.approx([0, 1, 0], abs=0.001)
    assert not row["depth"].numpy()[is_sky].any() and not row["range"].numpy()[is_sky].any()
    assert row["normal"].numpy()[is_sky].any(axis=1).mean() < 0.005  # the edges are antialiased


def test_blenderproc_flow_and_objects():
    first, second, last = sample("blenderproc_hdf5")

    def share(*arguments):
        return carried(*arguments, lowest_id=2).mean()

    assert share(first, second) == pytest.approx(0.988, abs=0.005)
    assert share(first, second, "flow", np.negative) == pytest.approx(0.65, abs=0.02)
    assert share(first, second, "flow", lambda flow: flow[..., ::-1]) == pytest.approx(0.76, abs=0.02)
    assert share(second, first, "backward_flow") == pytest.approx(0.967, abs=0.005)
    assert first["backward_flow"] is None and last["flow"] is None and second["flow"] is not None
    labels = [(each["instance_id"], each["label_id"], each["label"]) for each in first["instances"]]
    assert labels == [(1, None, None), (2, 1, "class_1"), (3, 1, "class_1"), (4, 2, "class_2"), (5, 5, "class_5")]


def test_blenderproc_masks_are_those_of_its_coco_writer():
    from pycocotools import mask as coco_mask

    ids = sample("blenderproc_hdf5")[0]["instance"].numpy()
    stated = json.loads((DATA / "blenderproc_coco/coco_annotations.json").read_text())["annotations"][:4]
    for id_, each in enumerate(stated, 2):
        runs = coco_mask.frPyObjects(each["segmentation"], 240, 320)
        assert coco_mask.encode(np.asfortranarray(ids == id_, np.uint8)) == runs
    assert extents(ids)[2] == (117, 107, 66, 42) == tuple(stated[0]["bbox"])


def test_bop_boxes_get_their_last_pixel_and_empty_space_is_no_wall():
    rows = sample("blenderproc_bop")
    row, scene = rows[0], DATA / "blenderproc_bop/train_pbr/000000"
    assert (row["run"], row["split"], row["camera"]["cx"]) == ("train_pbr", "train", pytest.approx(150.75))
    is_first = np.isin(row["instance"].numpy(), [1, *by_id(row["hierarchy"])[1]["children"]])
    assert boxes_by_id(row["boxes2d"])[1] == extents(is_first * 1)[1] == (117, 106, 66, 42)
    assert np.add(row["metrics"][0]["values"][0]["bbox_obj"], [0, 0, 1, 1]).tolist() == [117, 106, 66, 57]
    assert (row["depth"].numpy() == 0).mean() == pytest.approx(0.44, abs=0.005) and row["depth"].numpy().max() < 3
    assert [each["label_id"] for each in row["boxes3d"]] == [1, 1, 2, 5]
    assert row["boxes3d"][0]["size"] == pytest.approx([0.2, 0.1, 0.14])
    assert row["camera"]["position"] == pytest.approx([0.9, 0.45, -0.7], abs=1e-5)

    def from_the_cubes(**options):
        ids, points = row["instance"].numpy(), points_of(row, **options)
        return np.median(
            np.abs(np.hstack([beyond(box, points[ids == box["instance_id"]]) for box in row["boxes3d"][:2]]))
        )

    assert from_the_cubes() == pytest.approx(0.016e-3, rel=0.3) and from_the_cubes(shift=0.5) == pytest.approx(
        0.38e-3, rel=0.2
    )
    assert (beyond_own_boxes(rows) <= 0.0002).mean() == pytest.approx(0.97, abs=0.015)
    assert (beyond_own_boxes(rows, is_range=True) <= 0.0002).mean() == pytest.approx(0.17, abs=0.03)

    stated = np.array([Image.open(file) for file in sorted(scene.glob("mask_visib/*"))]).reshape(3, 4, 240, 320) > 0
    masks = stated[0]
    assert (stated.sum(axis=1) > 1).sum() == 148
    np.testing.assert_array_equal(row["instance"].numpy() > 0, masks.any(axis=0))
    for row, masks in zip(rows, stated, strict=True):
        children = {each["instance_id"]: each["children"] for each in row["hierarchy"]}
        for id_, mask in enumerate(masks, 1):
            np.testing.assert_array_equal(np.isin(row["instance"].numpy(), [id_, *children.get(id_, ())]), mask)


def test_bop_masks_lie_beside_the_image():
    offsets = [
        np.argwhere(bop["instance"].numpy() == id_).mean(axis=0)
        - np.argwhere(true["instance"].numpy() == id_ + 1).mean(axis=0)
        for bop, true in zip(sample("blenderproc_bop"), sample("blenderproc_hdf5"), strict=True)
        for id_ in range(1, 5)
    ]
    assert np.median(offsets, axis=0) == pytest.approx([-0.8, -0.4], abs=0.2)


def test_bop_survives_export_and_import(tmp_path):
    export = gtpipe.convert(DATA / "blenderproc_bop", tmp_path / "out", to="bop", depth_scale=0.1).destination
    for name, fields in {
        "scene_gt": ["obj_id", "cam_R_m2c", "cam_t_m2c"],
        "scene_camera": ["cam_K", "cam_t_w2c"],
    }.items():
        before, after = (
            json.loads((folder / f"000000/{name}.json").read_text())["2"]
            for folder in (DATA / "blenderproc_bop/train_pbr", export / "train")
        )
        for old, new in zip(*(each if name == "scene_gt" else [each] for each in (before, after)), strict=True):
            for field in fields:
                assert new[field] == pytest.approx(old[field], rel=1e-5, abs=1e-4), field
    for old, new in zip(sample("blenderproc_bop"), gtpipe.open(export), strict=True):
        for name in ("rgb", "depth", "instance"):
            np.testing.assert_array_equal(new[name].numpy(), old[name].numpy(), err_msg=name)
        assert new["occlusion"] == old["occlusion"] and new["split"] == "train"
    for file in (DATA / "blenderproc_bop/train_pbr").glob("*/mask_visib/*"):
        np.testing.assert_array_equal(Image.open(export / "train/000000/mask_visib" / file.name), Image.open(file))


@pytest.mark.parametrize(
    ("name", "to"), [("blenderproc_bop", "bop"), ("blenderproc_bop", "solo"), ("replicator_pallets", "solo")]
)
def test_an_export_is_held_to_its_renderers_rules(tmp_path, name, to):
    export = gtpipe.convert(DATA / name, tmp_path / "out", to=to).destination
    before, after = ([each.message for each in gtpipe.validate(path).findings] for path in (DATA / name, export))
    assert after == before


def test_kubric_depth_is_range():
    rows = sample("kubric_scene")
    row, camera = rows[0], rows[0]["camera"]
    assert (camera["fx"], camera["fy"], camera["cx"], camera["cy"]) == (210, 210, 96, 64)
    x, y, z = row["boxes3d"][0]["translation"]
    assert (x, y, z) == pytest.approx((0.664, 0.111, 5.480), abs=0.0005)
    assert (96 + 210 * x / z, 64 - 210 * y / z) == pytest.approx((121.448, 59.728), abs=0.001)
    is_inside = beyond_own_boxes(rows) <= 0.001
    assert len(is_inside) == 16_242 and is_inside.all()
    assert (beyond_own_boxes(rows, shift=-0.5) <= 0.001).mean() == pytest.approx(0.54, abs=0.01)
    assert (beyond_own_boxes(rows, is_range=False) <= 0.001).mean() == pytest.approx(0.92, abs=0.01)
    assert boxes_by_id(row["boxes2d"])[1] == (109, 35, 26, 50)
    assert row["instances"][0]["visible_pixels"] == (row["instance"].numpy() == 1).sum() == 1049
    assert rotated(camera["rotation"], directions(row)[-1, 0]) == pytest.approx([0, 1, 0], abs=1e-4)
    assert row["range"].numpy()[0, 0] == 0 and not row["normal"].numpy()[0, 0].any()


def test_kubric_flow_has_x_first_and_points_back():
    _, before, row, after, *_ = sample("kubric_scene")
    assert carried(row, after).mean() == pytest.approx(0.97, abs=0.005)
    assert carried(row, after, "flow", lambda flow: flow[..., ::-1]).mean() == pytest.approx(0.45, abs=0.005)
    assert carried(row, before, "backward_flow").mean() == pytest.approx(0.96, abs=0.005)
    assert carried(row, before, "backward_flow", np.negative).mean() == pytest.approx(0.31, abs=0.005)


@pytest.mark.parametrize(
    "name", ["replicator_pallets", "replicator_depth_only", "blenderproc_hdf5", "blenderproc_bop", "kubric_scene"]
)
def test_validate_finds_nothing_false(name):
    sample(name)
    # BlenderProc's BOP masks do lie beside the depth.
    expected = [("note", "depth_misses_object")] * (name == "blenderproc_bop")
    assert [(each.severity, each.check) for each in gtpipe.validate(DATA / name).findings] == expected


@pytest.mark.parametrize("name", ["replicator_pallets", "blenderproc_hdf5", "blenderproc_bop", "kubric_scene"])
def test_labels_hold_after_a_flip_a_crop_and_a_resize(tmp_path, name):
    camera = sample(name)[0]["camera"]
    width, height = (camera[side] * 3 // 4 for side in ("width", "height"))
    steps = [
        {"use": "flip"},
        {"use": "crop", "x": width // 5, "y": height // 8, "width": width, "height": height},
        {"use": "resize", "width": width * 2 // 3, "height": height * 5 // 4},
    ]
    source = gtpipe.open(DATA / name, columns=[each for each in sample(name)[0] if each not in ("rgb", "normal")])
    rows = gtpipe.open(gtpipe.process(source, tmp_path / "out", steps, backend="cpu").destination)
    first, pixel = rows[0], 1 / camera["fx"]  # at a distance of 1
    if name == "replicator_pallets":
        id_ = cardboard_box(first)
        box = by_id(first["boxes3d"])[id_]
        is_inside = beyond(box, points_of(first)) <= pixel * box["translation"][2] / 2
        assert is_inside.sum() == pytest.approx(25_760 * 2 / 3 * 5 / 4, rel=0.02)
        assert extents(is_inside * 1)[1] == pytest.approx(boxes_by_id(first["boxes2d"])[id_], abs=1.5)
    elif name == "blenderproc_hdf5":
        heights = in_world(first, points_of(first))[first["instance"].numpy() == 1][:, 1]
        assert np.abs(heights).max() < 3 * pixel
    else:
        distance = max(box["translation"][2] for box in first["boxes3d"])
        assert (beyond_own_boxes(rows) <= pixel * distance).mean() > (0.9999 if name == "kubric_scene" else 0.96)
    if "flow" in rows.columns:
        for start, end, column in ((0, 1, "flow"), (1, 0, "backward_flow")):
            after, before = (
                carried(each[start], each[end], column, lowest_id=2).mean() for each in (rows, sample(name))
            )
            assert before > 0.9 and after > before - 0.04
