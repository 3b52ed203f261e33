"""Against the positions and normals that the ray-caster wrote, and against OpenCV."""

import itertools

import cv2
import numpy as np
import pytest
from stepping import SIGNS, by_id, distances_outside, edited, projected, rotation, run, step

import gtpipe
from gtpipe.errors import DataError, PipelineError

CORNERS = np.array(list(itertools.product((-0.5, 0.5), repeat=3)))


def true_normals(row):
    normals = (row["normal"] * 2 - 1) * [1, 1, -1]
    return np.where(row["normal"].any(axis=2, keepdims=True), normals / np.linalg.norm(normals, axis=2)[..., None], 0)


def test_depth_and_range_come_from_whichever_a_capture_has(stored, backend):
    for row in run(stored, step("planar_depth"), step("range"), backend=backend):
        np.testing.assert_allclose(row["depth"], row["position"][..., 2], rtol=1e-5)
        np.testing.assert_allclose(row["range"], np.linalg.norm(row["position"], axis=2), rtol=1e-5)


def test_a_named_input_that_is_null_gives_null(stored):
    rows = run(stored, step("planar_depth", input="range", output="planar"), columns="planar")
    assert [row["planar"] is None for row in rows] == [True, False] * 4


@pytest.mark.parametrize("axes", SIGNS)
@pytest.mark.parametrize("frame", ["camera", "world"])
def test_points_and_normals_in_each_frame(stored, backend, axes, frame):
    steps = step("points", axes=axes, frame=frame), step("normals", axes=axes, frame=frame, output="unit")
    for row in run(stored, *steps, backend=backend):
        points, normals, signs = row["position"], true_normals(row), SIGNS["unity"] * SIGNS[axes]
        if frame == "world":
            turn = rotation(row["camera"]["rotation"]).T
            points, normals = (points @ turn + row["camera"]["position"]) * (points[..., 2:] > 0), normals @ turn
        np.testing.assert_allclose(row["points"], points * signs, atol=2e-4, rtol=1e-5)
        np.testing.assert_allclose(row["unit"], normals * signs, atol=1e-5)


def test_normals_from_depth_are_the_surfaces_own_up_to_their_edges(stored, backend):
    for row in run(stored, step("normals_from_depth", output="made"), backend=backend):
        has_surface, cosines = row["position"][..., 2] > 0, (row["made"] * true_normals(row)).sum(axis=2)
        assert not row["made"][~has_surface].any()
        assert (cosines[has_surface] > 0.99).mean() > 0.96
        outlines = cv2.morphologyEx(row["instance"].astype(np.float32), cv2.MORPH_GRADIENT, np.ones((3, 3))) > 0
        assert np.median(cosines[outlines & has_surface]) > 0.999


def test_disparity(stored, backend):
    steps = step("resize", scale=0.5), step("disparity", baseline=0.2), step("disparity", output="inverse")
    for row in run(stored, *steps, backend=backend)[::2]:
        inverse = np.divide(1, row["depth"], np.zeros_like(row["depth"]), where=row["depth"] > 0)
        np.testing.assert_allclose(row["inverse"], inverse, rtol=1e-5)
        np.testing.assert_allclose(row["disparity"], inverse * 0.2 * 169.62137 / 2, rtol=1e-5)
    with pytest.raises(PipelineError, match="cannot move 'disparity'"):
        run(stored, *steps[::-1])


def test_an_orthographic_camera(sample, backend, tmp_path):
    """Its view is 16 m by 12 m, so a pixel is 1/12 m wide."""
    view = {"projection": "Isometric", "matrix": [1 / 8, 0, 0, 0, 1 / 6, 0, 0, 0, -0.002]}
    flat = edited(sample, tmp_path / "solo", lambda capture: capture.update(view))
    v, u = np.indices((144, 192)) + 0.5
    x, y = (u - 96) / 12, (72 - v) / 12
    steps = step("crop", x=30, y=20, width=100, height=100), step("flip"), step("points")
    for old, new in zip(run(flat), run(flat, *steps, backend=backend), strict=True):
        z = old["depth"] if old["range"] is None else np.sqrt(np.maximum(old["range"] ** 2 - x**2 - y**2, 0))
        expected = (np.dstack([-x, y, z]) * (z[..., None] > 0))[20:120, 129:29:-1]
        sure = np.abs(expected[..., 2] - 0.05) > 0.0499
        np.testing.assert_allclose(new["points"][sure], expected[sure], atol=1e-3)
    with pytest.raises(DataError, match="orthographic"):
        run(flat, step("disparity", baseline=0.1))


@pytest.mark.parametrize("axes", ["opencv", "opengl"])
@pytest.mark.parametrize("after", [[], [step("flip"), step("rotate90")]])
def test_new_axes_describe_the_same_scene(stored, backend, axes, after):
    signs = SIGNS["unity"] * SIGNS[axes]
    olds = run(stored, *after, step("points", frame="world"))
    news = run(stored, step("axes", to=axes), *after, step("points", frame="world"), backend=backend)
    for old, new in zip(olds, news, strict=True):
        np.testing.assert_allclose(new["position"], old["position"] * signs, atol=1e-5)
        np.testing.assert_allclose(new["points"], old["points"] * signs, atol=2e-4, rtol=1e-5)
        assert (new["normal"] * true_normals(old) * signs).sum(axis=2)[old["instance"] > 0].min() > 0.79
        assert distances_outside(new, new["position"])[0].max() < 1e-4
        for point in (point for person in new["keypoints"] for point in person["points"] if point["state"]):
            assert projected(point["position"], new["camera"], axes) == pytest.approx(
                [point["x"], point["y"]], abs=0.01
            )


def test_projected_corners_are_opencvs_and_the_box_takes_in_the_visible_one(stored):
    for row in run(stored, step("axes", to="opencv"), step("project_boxes3d")):
        camera = row["camera"]
        matrix = np.array([[camera["fx"], 0, camera["cx"]], [0, camera["fy"], camera["cy"]], [0, 0, 1]])
        for box, ours in zip(row["boxes3d"], row["projected_boxes"], strict=True):
            pose = cv2.Rodrigues(rotation(box["rotation"]))[0], np.array(box["translation"])
            corners = cv2.projectPoints(CORNERS * box["size"], *pose, matrix, None)[0][:, 0]
            np.testing.assert_allclose(np.transpose([ours["u"], ours["v"]]), corners, atol=1e-6)
            whole = [ours[key] for key in ("x", "y", "width", "height")]
            assert whole == pytest.approx([*corners.min(axis=0), *np.ptp(corners, axis=0)])
            if seen := by_id(row["boxes2d"]).get(box["instance_id"]):
                assert ours["x"] <= seen["x"] + 0.5 and ours["y"] + ours["height"] >= seen["y"] + seen["height"] - 0.5


def test_a_box_that_reaches_behind_the_camera(sample, tmp_path):
    def beside_the_camera(capture):
        for box in (box for each in capture["annotations"] if "3D" in each["@type"] for box in each["values"]):
            box.update(translation=[1, 0, 1], size=[1, 1, 6], rotation=[0, 0, 0, 1])

    row = run(edited(sample, tmp_path / "solo", beside_the_camera), step("project_boxes3d", clip=True))[0]
    box, left = row["projected_boxes"][0], 96 + 169.62137 * 0.5 / 4
    assert np.isnan(box["u"]).tolist() == [True, False] * 4
    assert [box[key] for key in ("x", "y", "width", "height")] == pytest.approx([left, 0, 192 - left, 144])


def one_capture(folder, kind, values, projection="perspective", focal=2.0):
    height, width = values.shape
    camera = {"width": width, "height": height, "fx": focal, "fy": focal, "cx": width / 2, "cy": height / 2}
    camera |= {"position": [0, 0, 0], "rotation": [0, 0, 0, 1], "projection": projection}
    row = {"rgb": np.zeros((height, width, 3), np.uint8), kind: values.astype(np.float32), "camera": camera}
    return gtpipe.write(folder, [row], kinds={name: name for name in row}).destination


def test_an_orthographic_range_is_the_distance_from_the_cameras_position(tmp_path, backend):
    """At 4 pixels in 3 m, the centres lie 0.375 m and 1.125 m off the axis, whatever their depth."""
    depth, across = np.full((2, 4), 2.0), np.array([1.125, 0.375, 0.375, 1.125])
    distance = np.tile(np.sqrt(across**2 + 0.375**2 + 2**2), (2, 1))
    for given, values, use, made, expected in (
        ("depth", depth, "range", "range", distance),
        ("range", distance, "planar_depth", "depth", depth),
    ):
        source = one_capture(tmp_path / given, given, values, "orthographic", focal=4 / 3)
        np.testing.assert_allclose(run(source, step(use), backend=backend)[0][made], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("use", "made"),
    [("points", "points"), ("planar_depth", "depth"), ("range", "range"), ("normals_from_depth", "normal")],
)
def test_runs_of_two_sizes_with_depth_and_with_range_give_together_what_they_give_alone(tmp_path, use, made):
    runs = [
        one_capture(tmp_path / "a", "depth", np.full((6, 8), 2)),
        one_capture(tmp_path / "b", "range", np.full((3, 4), 5)),
    ]
    merged = gtpipe.open(gtpipe.process(runs, tmp_path / "out", [step(use)], backend="cpu").destination)
    for source, row in zip(runs, merged, strict=True):
        np.testing.assert_array_equal(row[made].numpy(), run(source, step(use))[0][made])
