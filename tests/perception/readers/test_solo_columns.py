"""Which columns a run gets, and what their records hold."""

import copy
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
from opening import open_source

import gtpipe
from gtpipe.perception import Dataset
from gtpipe.perception.views.subset import Subset

BOXES, INSTANCE = "BoundingBox2DAnnotation", "InstanceSegmentationAnnotation"
SEMANTIC, INFO = "SemanticSegmentationAnnotation", "RenderedObjectInfoMetric"


def opened(root):
    return gtpipe.open(root)


def by_id(objects):
    return {found["instance_id"]: found for found in objects}


def rotate(quaternion, point):
    axis, w = np.array(quaternion[:3]), quaternion[3]
    return point + 2 * np.cross(axis, np.cross(axis, point) + w * np.array(point))


def test_worked_numbers_of_unitys_sample(real_data):
    dataset = opened(real_data / "solo-0.10")
    row = dataset[0]
    camera = row["camera"]
    fx, fy, cx, cy = (camera[name] for name in ("fx", "fy", "cx", "cy"))
    assert (fx, fy, cx, cy) == pytest.approx((665.2206, 665.2206, 512, 384), abs=1e-3)
    assert rotate(camera["rotation"], [0, 0, 1]) == pytest.approx([-0.491584, -0.231871, 0.839393], abs=1e-5)
    for instance_id, world, corner, box, pixels in (
        (3, (-1.65, 0, 0), (184.723, 470.562), (167, 308, 228, 192), 35950),
        (2, (1.5, -0.5, 0.83), (669.463, 605.733), (669, 400, 234, 266), 47768),
    ):
        cube = by_id(row["boxes3d"])[instance_id]
        centre = rotate(camera["rotation"], cube["translation"]) + camera["position"]
        assert centre == pytest.approx(world, abs=1e-4)
        x, y, z = cube["translation"] + rotate(cube["rotation"], -np.array(cube["size"]) / 2)
        assert (cx + fx * x / z, cy - fy * y / z) == pytest.approx(corner, abs=2e-3)
        assert tuple(by_id(row["boxes2d"])[instance_id][n] for n in ("x", "y", "width", "height")) == box
        assert (row["instance"].numpy() == instance_id).sum() == pixels
    assert dataset.labels("semantic") == {1: "Crate", 2: "Cube", 3: "Box", 4: "Terrain", 5: "Character"}
    assert (row["semantic"].numpy() == 1).sum() == 83718
    assert row["keypoints"][0]["label"] == "Character"
    assert [row["sequence"] for row in dataset] == [0, 1]


def test_depth_that_names_no_strategy_is_range(real_data):
    row = opened(real_data / "solo-groceries")[0]
    camera = row["camera"]
    ray = np.array([(100.5 - camera["cx"]) / camera["fx"], (camera["cy"] - 600.5) / camera["fy"], 1])
    point = row["range"].numpy()[600, 100] * ray / np.linalg.norm(ray)
    assert point == pytest.approx([-0.496132, -0.261027, 0.801899], abs=1e-5)
    assert "depth" not in row
    assert row["normal"] is None


def test_two_cameras_share_columns_but_not_depth_and_range(sample):
    source = open_source(sample)
    assert " ".join(source.schema) == (
        "run sequence step sensor rgb alpha instance semantic depth range normal position "
        "boxes2d boxes3d keypoints instances occlusion camera metrics extras"
    )
    assert (source.schema.provisional, list(source.warnings)) == ({"alpha"}, [])
    assert source.schema["instance"].objects == "instances"
    assert source.schema["keypoints"].details["template"]["keypoints"]
    first, second = Dataset(Subset.of(source))[:2]
    assert (first["range"], second["depth"]) == (None, None)
    assert first["boxes2d"] and second["boxes2d"] and first["depth"] and second["range"]


def test_read_gives_the_asked_rows_and_columns_in_the_schemas_types(sample):
    source = pickle.loads(pickle.dumps(open_source(sample)))
    for rows, columns in (([3, 0, 3], ["camera", "rgb", "step"]), ([], []), ([1], list(source.schema))):
        captures = source.read(rows, columns)
        assert captures.records.schema == source.schema.select(columns).records_schema()
        assert all(column.num_chunks == 1 for column in captures.records.columns)
        assert [captures.key(n) for n in range(len(rows))] == [source.read([row], []).key(0) for row in rows]
    assert str(sample) not in json.dumps(source.provenance)


def test_opening_loads_no_compiler(sample):
    code = "import sys; from gtpipe.perception.dataset import open; open(sys.argv[1]).table(); "
    subprocess.run([sys.executable, "-c", code + "assert 'numba' not in sys.modules", sample], check=True)


@pytest.mark.parametrize(
    ("projection", "matrix", "expected"),
    [
        ("Perspective", [2.5, 0, 0, 0, 4, 0, 0, 0, -1.1], ("perspective", 1500, 1600, 600, 400)),
        ("PERSPECTIVE", [2.5, 0, 0, 0, 4, 0, 0.5, 0.25, -1.1], ("perspective", 1500, 1600, 300, 500)),
        ("Isometric", [0.5, 0, 0, 0, 0.75, 0, 0, 0, -0.002], ("orthographic", 300, 300, 600, 400)),
        (None, [0.5, 0, 0, 0, 0.75, 0, 0, 0, -0.002], ("orthographic", 300, 300, 600, 400)),
        ("fisheye", [1, 0, 0, 0, 1, 0, 0, 0, 1], ("fisheye", None, None, None, None)),
    ],
)
def test_intrinsics(solo_run, projection, matrix, expected):
    solo_run.capture.update(projection=projection, matrix=matrix, dimension=[1200.0, 800.0])
    dataset = opened(solo_run.save())
    assert tuple(dataset[0]["camera"][name] for name in ("projection", "fx", "fy", "cx", "cy")) == expected
    assert dataset.schema["rgb"].shape == (None, None, 3)


def test_two_labelers_of_a_kind_on_one_camera(solo_run):
    box = {"instanceId": 1, "labelId": 1, "labelName": "other", "origin": [1, 2], "dimension": [3, 4]}
    solo_run.capture["annotations"] += [
        solo_run.record(BOXES) | {"id": "mine", "values": [box]},
        solo_run.record(INSTANCE) | {"id": "mine too"},
    ]
    dataset = opened(solo_run.save())
    boxes = [name for name in dataset.columns if name.startswith("boxes2d")]
    assert boxes == ["boxes2d_bounding box", "boxes2d_mine"]
    assert dataset.labels("boxes2d_mine") == {1: "other"}
    assert dataset[1]["boxes2d_bounding box"] and dataset[1]["boxes2d_mine"] is None
    assert dataset.schema["instance_mine too"].objects == "instances_mine too"


def test_cameras_whose_label_ids_clash_get_separate_columns(solo_run):
    box = solo_run.record(BOXES)["values"][0] | {"labelName": "other"}
    solo_run.record(BOXES).update(id="mine", values=[box])
    (solo_run.folder / "step1.frame_data.json").unlink()
    dataset = opened(solo_run.save())
    assert dataset.labels("boxes2d_mine") == {box["labelId"]: "other"}
    assert "boxes2d_bounding box_0" in dataset.columns


def test_an_ambiguous_id_gives_keypoints_no_label(solo_run):
    label_id = solo_run.record("KeypointAnnotation")["values"][0]["labelId"]
    assert opened(solo_run.root)[0]["keypoints"][0]["label"] is not None
    box = solo_run.record(BOXES)["values"][0] | {"labelId": label_id, "labelName": "other"}
    solo_run.capture["annotations"].append(solo_run.record(BOXES) | {"id": "mine", "values": [box]})
    assert opened(solo_run.save())[0]["keypoints"][0]["label"] is None


def test_absent_is_not_empty(solo_run):
    del solo_run.record(BOXES)["values"]
    solo_run.capture["annotations"].remove(solo_run.record("BoundingBox3DAnnotation"))
    solo_run.file(INSTANCE).unlink()
    solo_run.file(SEMANTIC).unlink()
    solo_run.capture["filename"] = None
    source = open_source(solo_run.save())
    row = Dataset(Subset.of(source))[0]
    assert (row["boxes2d"], row["boxes3d"], row["instance"], row["rgb"]) == ([], None, None, None)
    assert row["instances"]
    (warning,) = source.warnings
    assert "missing" in warning and "and 1 more" in warning


def test_visible_pixels_are_joined_on_the_id(solo_run):
    counted = solo_run.record(INFO)["values"]
    counted.reverse()
    counted.pop()
    counts = {found["instanceId"]: found["visiblePixels"] for found in counted}
    listed = by_id(opened(solo_run.save())[0]["instances"])
    assert {id_: found["visible_pixels"] for id_, found in listed.items()} == dict.fromkeys(listed) | counts

    solo_run.capture["annotations"].remove(solo_run.record(INSTANCE))
    assert by_id(opened(solo_run.save())[0]["instances"]) == {id_: listed[id_] for id_ in counts}


def test_labels_come_from_the_frames_when_the_top_files_are_missing(solo_run):
    expected = opened(solo_run.root).labels("boxes2d")
    for path in solo_run.root.glob("*.json"):
        path.unlink()
    source = open_source(solo_run.root)
    assert "top files are missing" in source.warnings[0]
    boxes = Dataset(Subset.of(source).select("boxes2d"))
    assert boxes.labels("boxes2d") == expected  # the object count lists them all


def test_shared_colours_and_custom_files_are_warned_of(solo_run):
    classes, objects = solo_run.record(SEMANTIC)["instances"], solo_run.record(INSTANCE)["instances"]
    classes.append(classes[0] | {"labelName": "zebra"})
    objects[1]["color"] = copy.copy(objects[0]["color"])
    solo_run.capture["annotations"].append({"@type": "Flow", "id": "flow", "filename": "flow.exr"})
    source = open_source(solo_run.save())
    assert len(source.warnings) == 3
    for words in ("'zebra'", "objects share a mask colour", "sequence.0/flow.exr"):
        assert words in " ".join(source.warnings)
    assert max(source.schema["semantic"].labels) not in Dataset(Subset.of(source))[0]["semantic"].numpy()
