"""Checks the sample dataset against itself and its generator, without gtpipe."""

import itertools
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import imagecodecs
import numpy as np
import OpenEXR
import pytest
from numpy.testing import assert_allclose, assert_array_equal

SAMPLE_DATA = Path(__file__).resolve().parents[1] / "sample_data"
SOLO = SAMPLE_DATA / "solo"
SIGNS = np.array(list(itertools.product((-1, 1), repeat=3)))


def generate(out, options=""):
    command = [sys.executable, SAMPLE_DATA / "generate.py", out, *options.split()]
    return subprocess.run(command, capture_output=True, text=True)


def files(folder):
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())


def decode(path):
    if path.suffix == ".png":
        return imagecodecs.png_decode(path.read_bytes())
    return OpenEXR.File(str(path)).channels()["RGBA"].pixels


def rotation(quaternion):
    x, y, z, w = quaternion
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    return np.eye(3) + 2 * w * cross + 2 * cross @ cross


@dataclass
class Capture:
    folder: Path
    record: dict
    metrics: list

    def find(self, kind):
        mine = [metric for metric in self.metrics if metric["sensorId"] == self.record["id"]]
        (entry,) = (e for e in self.record["annotations"] + mine if e["@type"].endswith(f".{kind}"))
        return entry

    def values(self, kind):
        return {value["instanceId"]: value for value in self.find(kind)["values"]}

    def image(self, kind):
        return decode(self.folder / self.find(kind)["filename"])

    def masks(self):
        pixels = self.image("InstanceSegmentationAnnotation")
        instances = self.find("InstanceSegmentationAnnotation")["instances"]
        return {entry["instanceId"]: (pixels == entry["color"]).all(axis=-1) for entry in instances}

    def intrinsics(self):
        m, (width, height) = self.record["matrix"], self.record["dimension"]
        return m[0] * width / 2, m[4] * height / 2, (1 - m[6]) * width / 2, (1 + m[7]) * height / 2

    def points(self):
        depth = self.image("DepthAnnotation")[..., :1]
        fx, fy, cx, cy = self.intrinsics()
        row, col = np.indices(depth.shape[:2]) + 0.5
        rays = np.stack([(col - cx) / fx, (cy - row) / fy, np.ones_like(col)], axis=-1)
        if self.find("DepthAnnotation")["measurementStrategy"] == "Range":
            rays /= np.linalg.norm(rays, axis=-1, keepdims=True)
        return rays * depth


def captures_in(folder):
    frames = {path: json.loads(path.read_bytes()) for path in sorted(folder.glob("*/*.frame_data.json"))}
    return [Capture(p.parent, c, frame["metrics"]) for p, frame in frames.items() for c in frame["captures"]]


CAPTURES = captures_in(SOLO)
each_capture = pytest.mark.parametrize("capture", CAPTURES, ids=lambda c: f"{c.folder.name}/{c.record['filename']}")


def assert_same_json(got, wanted):
    assert type(got) is type(wanted)
    if isinstance(wanted, dict):
        assert list(got) == list(wanted)
        got, wanted = list(got.values()), list(wanted.values())
    if isinstance(wanted, list):
        for pair in zip(got, wanted, strict=True):
            assert_same_json(*pair)
    else:
        assert got == (pytest.approx(wanted, rel=1e-6, abs=1e-6) if isinstance(wanted, float) else wanted)


def test_the_committed_data_is_what_the_generator_makes(tmp_path):
    result = generate(tmp_path)
    assert result.returncode == 0, result.stderr
    assert files(tmp_path) == files(SOLO)
    for name in files(SOLO):
        got, wanted = tmp_path / name, SOLO / name
        if name.suffix == ".json":
            assert_same_json(json.loads(got.read_bytes()), json.loads(wanted.read_bytes()))
        elif name.suffix == ".exr" or "segmentation" in name.name:
            assert_allclose(decode(got), decode(wanted), rtol=1e-6, atol=1e-6, err_msg=str(name))
        else:
            # Another platform's sines can tip a colour that lies halfway between two levels.
            assert_allclose(decode(got).astype(int), decode(wanted), atol=1, err_msg=str(name))


def test_benchmark_frames_are_right_and_do_not_depend_on_the_workers(tmp_path):
    options = "--like-groceries --sequences 3 --width 160 --height 120 --workers"
    for workers in "12":
        result = generate(tmp_path / workers, f"{options} {workers}")
        assert result.returncode == 0, result.stderr
    assert files(tmp_path / "1") == files(tmp_path / "2")
    for name in files(tmp_path / "1"):
        assert (tmp_path / "1" / name).read_bytes() == (tmp_path / "2" / name).read_bytes()
    assert len({path.read_bytes() for path in tmp_path.glob("1/*/step0.camera.png")}) == 3
    capture = captures_in(tmp_path / "1")[0]
    test_boxes_and_counts_are_those_of_the_mask(capture)
    test_depth_unprojects_into_the_3d_boxes(capture)


def test_empty_lists_of_objects_are_left_out(tmp_path):
    generate(tmp_path, "--objects 0 --sequences 1 --steps 1 --cameras 1 --annotations boxes2d")
    (capture,) = captures_in(tmp_path)
    assert "values" not in capture.find("BoundingBox2DAnnotation")


def test_a_folder_with_files_in_it_is_refused(tmp_path):
    (tmp_path / "notes.txt").touch()
    result = generate(tmp_path)
    assert result.returncode == 2
    assert "not an empty folder" in result.stderr


@each_capture
def test_boxes_and_counts_are_those_of_the_mask(capture):
    masks, boxes = capture.masks(), capture.values("BoundingBox2DAnnotation")
    info, occlusion = capture.values("RenderedObjectInfoMetric"), capture.values("OcclusionMetric")
    assert masks.keys() == boxes.keys() == info.keys() == occlusion.keys()
    for instance_id, mask in masks.items():
        rows, cols = mask.nonzero()
        assert boxes[instance_id]["origin"] == [cols.min(), rows.min()]
        assert boxes[instance_id]["dimension"] == [np.ptp(cols) + 1, np.ptp(rows) + 1]
        assert info[instance_id]["visiblePixels"] == len(rows)
        shares = occlusion[instance_id]
        assert 0 < shares["percentVisible"] <= 1
        assert_allclose(shares["percentVisible"], shares["percentInFrame"] * shares["visibilityInFrame"], 1e-6)


@each_capture
def test_the_semantic_mask_follows_the_instance_mask(capture):
    entries = capture.find("SemanticSegmentationAnnotation")["instances"]
    colors = {entry["labelName"]: entry["pixelValue"] for entry in entries}
    pixels, boxes = capture.image("SemanticSegmentationAnnotation"), capture.values("BoundingBox2DAnnotation")
    wanted = np.full_like(pixels, (0, 0, 0, 255))
    for instance_id, mask in capture.masks().items():
        wanted[mask] = colors[boxes[instance_id]["labelName"]]
    assert_array_equal(pixels, wanted)


@each_capture
def test_depth_unprojects_into_the_3d_boxes(capture):
    points, boxes = capture.points(), capture.values("BoundingBox3DAnnotation")
    for instance_id, mask in capture.masks().items():
        box = boxes[instance_id]
        local = (points[mask] - box["translation"]) @ rotation(box["rotation"])
        assert (np.abs(local) <= np.divide(box["size"], 2) + 1e-5).all()


@each_capture
def test_positions_are_the_unprojected_depth_and_the_ground_is_level(capture):
    points = capture.points()
    assert_allclose(capture.image("PixelPositionAnnotation")[..., :3], points, atol=1e-5)
    ground = (points[..., 2] > 0) & ~np.any(list(capture.masks().values()), axis=0)
    world = points[ground] @ rotation(capture.record["rotation"]).T + capture.record["position"]
    assert ground.any()
    assert_allclose(world[:, 1], 0, atol=1e-5)


@each_capture
def test_normals_face_the_camera_and_follow_the_depths_slope(capture):
    points, encoded = capture.points(), capture.image("NormalAnnotation")
    solid = points[..., 2] > 0
    normals = (2 * encoded[..., :3] - 1) * (1, 1, -1)
    assert (encoded[~solid] == (0, 0, 0, 1)).all()
    assert ((normals * points).sum(axis=-1)[solid] < 0).all()
    # On a plane or a sphere, a chord is square to the sum of the normals at its ends.
    for ahead, behind in ((np.s_[1:], np.s_[:-1]), (np.s_[:, 1:], np.s_[:, :-1])):
        skew = ((points[ahead] - points[behind]) * (normals[ahead] + normals[behind])).sum(axis=-1)
        inside = np.any([mask[ahead] & mask[behind] for mask in capture.masks().values()], axis=0)
        assert np.mean(np.abs(skew[inside]) < 1e-5) > 0.9  # the rest cross a box's edge


@each_capture
def test_keypoints_are_the_projected_corners_of_the_3d_boxes(capture):
    fx, fy, cx, cy = capture.intrinsics()
    boxes, (width, height) = capture.values("BoundingBox3DAnnotation"), capture.record["dimension"]
    for instance_id, figure in capture.values("KeypointAnnotation").items():
        box = boxes[instance_id]
        corners = box["translation"] + (SIGNS * box["size"] / 2) @ rotation(box["rotation"]).T
        for joint, (x, y, z) in zip(figure["keypoints"], corners, strict=True):
            u, v = cx + fx * x / z, cy - fy * y / z
            inside = 0 <= u < width and 0 <= v < height
            assert (joint["state"] > 0) == inside
            assert_allclose(joint["location"], np.multiply((u, v), inside), atol=1e-3)
            assert_allclose(joint["cameraCartesianLocation"], np.multiply((x, y, z), inside), atol=1e-5)


@each_capture
def test_keypoint_states_agree_with_the_depth(capture):
    depth = capture.points()[..., 2]
    depth[depth == 0] = np.inf
    for figure in capture.values("KeypointAnnotation").values():
        for joint in figure["keypoints"]:
            col, row = map(int, joint["location"])
            around = depth[max(row - 1, 0) : row + 2, max(col - 1, 0) : col + 2]
            z = joint["cameraCartesianLocation"][2]
            assert joint["state"] != 1 or around.min() < z
            assert joint["state"] != 2 or around.max() > z


def test_the_sample_holds_the_awkward_cases():
    figures = [figure for c in CAPTURES for figure in c.values("KeypointAnnotation").values()]
    assert {joint["state"] for figure in figures for joint in figure["keypoints"]} == {0, 1, 2}
    shares = [value for c in CAPTURES for value in c.values("OcclusionMetric").values()]
    assert any(value["percentInFrame"] < 0.7 for value in shares)
    assert any(value["visibilityInFrame"] < 0.3 for value in shares)
    assert any(value["percentVisible"] == 1 for value in shares)
    info = [value for c in CAPTURES for value in c.values("RenderedObjectInfoMetric").values()]
    assert len({(v["instanceId"], *v["color"]) for v in info}) > len({v["instanceId"] for v in info})
    assert {c.find("DepthAnnotation")["measurementStrategy"] for c in CAPTURES} == {"Depth", "Range"}
