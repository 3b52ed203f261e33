"""`to_camera` and `level_camera`, against OpenCV and the ray-caster. They run on the ops' NumPy references."""

import itertools
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from law_backend import on_references  # noqa: F401
from rows import extents
from stepping import by_id, distances_outside, projected_by_opencv, rotation, run, step, unprojected

import gtpipe
from gtpipe.errors import GtpipeError, PipelineError
from gtpipe.perception.display.view import View

pytestmark = pytest.mark.filterwarnings("ignore::gtpipe.GtpipeWarning")

SIZE = {"width": 150, "height": 110}
K = [[150.0, 0, 77.3], [0, 150.0, 52.1], [0, 0, 1]]
BROWN = step("to_camera", **SIZE, K=K, distortion=[-0.3, 0.1, 0.01, -0.02, 0.0])
FISHEYE = step("to_camera", **SIZE, K=K, distortion=[-0.05, 0.02, 0.0, 0.01], model="fisheye")
LEVEL = step("level_camera")
CHAINS = {
    "brown": [BROWN],
    "fisheye": [FISHEYE],
    "own K": [step("crop", x=9, y=5, width=170, height=130), step("to_camera", distortion=[0.3, 0, 0, 0, 0])],
    "moved after": [BROWN, step("flip"), step("rotate90"), step("random_affine", angle=25), step("resize", scale=0.9)],
    "undistorted": [BROWN, step("to_camera")],
    "level": [step("affine", angle=12), LEVEL],
    "level lens": [FISHEYE, LEVEL],
}
WIDE = {"width": 64, "height": 48, "fx": 10.0, "fy": 10.0, "cx": 32.0, "cy": 24.0, "projection": "perspective"}


@pytest.fixture
def few(stored):
    return gtpipe.open(stored)[:4]


def pixel_centres(mask):
    return np.argwhere(mask)[:, ::-1] + 0.5


def over_focal_length(ops, image, camera):
    return image / camera.fx


def upright_box(instance_id, translation, size):
    pose = {"translation": translation, "size": size, "rotation": [0, 0, 0, 1]}
    return {"instance_id": instance_id, "label_id": 1, "label": "car", **pose}


def joints_of(row):
    return [point for each in row["keypoints"] or () for point in each["points"] if point["state"]]


@pytest.mark.parametrize("name", CHAINS)
def test_every_label_fits_the_camera_that_the_record_describes(few, name):
    made = step("points", output="made"), step("normals"), step("normals_from_depth", output="slopes")
    rows = run(few, *CHAINS[name], step("planar_depth"), *made, step("project_boxes3d"))
    assert sum(map(len, map(joints_of, rows))) > 10
    for row in rows:
        camera, has_surface = row["camera"], row["depth"] > 0
        for point in joints_of(row):
            place = projected_by_opencv(point["position"], camera)[0]
            assert place == pytest.approx([point["x"], point["y"]], abs=0.01)
        centres = pixel_centres(has_surface)
        assert np.abs(projected_by_opencv(row["made"][has_surface], camera) - centres).max() < 0.01
        distances, depths = distances_outside(row, row["made"])
        assert (distances < 0.012 * depths).all()  # two source pixels
        if row["position"] is not None:
            assert np.abs(projected_by_opencv(row["position"][has_surface], camera) - centres).max() < 1.8
            np.testing.assert_allclose(row["depth"], row["position"][..., 2], rtol=0.005)  # rays a pixel apart
        if row["normal"] is not None:
            assert np.median((row["slopes"] * row["normal"]).sum(axis=2)[row["instance"] > 0]) > 0.9
        tight, solids = extents(row["instance"]), by_id(row["projected_boxes"])
        for box in row["boxes2d"]:
            x, y, width, height = own = tuple(box[field] for field in ("x", "y", "width", "height"))
            assert own == tuple(tight[box["instance_id"]])
            if solid := solids.get(box["instance_id"]):
                assert solid["x"] - 2 < x and x + width < solid["x"] + solid["width"] + 2
                assert solid["y"] - 2 < y and y + height < solid["y"] + solid["height"] + 2


def test_the_image_is_opencvs_remap(few):
    for old, new in zip(run(few), run(few, BROWN), strict=True):
        own = old["camera"]
        matrix = np.array([[own["fx"], 0, own["cx"] - 0.5], [0, own["fy"], own["cy"] - 0.5], [0, 0, 1]])
        lens = np.array(K), np.array(BROWN["distortion"])
        maps, _ = cv2.initInverseRectificationMap(*lens, None, matrix, (150, 110), cv2.CV_32FC2)
        is_inside = ((maps >= 0) & (maps <= [191, 143])).all(axis=2)
        difference = np.abs(cv2.remap(old["rgb"], maps, None, cv2.INTER_LINEAR).astype(int) - new["rgb"])
        assert difference[is_inside].mean() < 0.3
        assert not new["rgb"][((maps < -0.6) | (maps > [191.6, 143.6])).any(axis=2)].any()


def test_without_a_mask_a_box_is_that_of_its_bent_outline(few):
    alone = step("drop", input=["instance", "instances"])
    for old, new in zip(run(few), run(few, alone, BROWN), strict=True):
        camera, before = old["camera"], by_id(old["boxes2d"])
        assert new["boxes2d"]
        for box in new["boxes2d"]:
            own = before[box["instance_id"]]
            u, v = np.meshgrid(*(own[a] + np.linspace(0, own[b], 50) for a, b in (("x", "width"), ("y", "height"))))
            rays = np.dstack([(u - camera["cx"]) / camera["fx"], (v - camera["cy"]) / camera["fy"], np.ones_like(u)])
            places = projected_by_opencv(rays, new["camera"], "opencv").clip(0, [150, 110])
            expected = [*places.min(axis=0), *np.ptp(places, axis=0)]
            assert [box[name] for name in ("x", "y", "width", "height")] == pytest.approx(expected, abs=0.02)


def test_a_3d_box_beyond_the_lens_has_left_and_is_not_projected_on_its_rim(tmp_path):
    """This lens sees to 46 degrees. The second box lies at 67, and the third is a wall whose edges all lie further."""
    boxes = [upright_box(1, [0, 0, 5], [1] * 3), upright_box(2, [12, 0, 5], [1] * 3)]
    boxes.append(upright_box(3, [0, 0, 9], [40, 40, 1]))
    lens = {"distortion": [-0.3, 0, 0, 0, 0]}
    pinhole = gtpipe.write(tmp_path / "pinhole", [{"camera": WIDE, "boxes3d": boxes}]).destination
    [row] = run(pinhole, step("to_camera", **lens))
    assert list(by_id(row["boxes3d"])) == [1, 3]
    camera = WIDE | lens | {"projection": "opencv"}
    distorted = gtpipe.write(tmp_path / "distorted", [{"camera": camera, "boxes3d": boxes}]).destination
    [row] = run(distorted, step("project_boxes3d"))
    assert [box["height"] > 0 for box in row["projected_boxes"]] == [True, False, True]


@pytest.mark.parametrize("projection", ["opencv", "opencv_fisheye"])
def test_a_preview_bends_the_edges_of_3d_boxes(tmp_path, projection):
    camera = WIDE | {"fx": 40.0, "fy": 40.0, "projection": projection, "distortion": [-0.2, 0.05, 0.01, 0.01]}
    row = {"camera": camera, "boxes3d": [upright_box(1, [0, 0, 5], [6, 4, 2])]}
    dataset = gtpipe.open(gtpipe.write(tmp_path / "lens", [row]).destination)
    [(_, lines)] = View(dataset.schema, dataset[0]).edges()
    corners, shares = np.array(list(itertools.product([-3, 3], [-2, 2], [4, 6]))), np.linspace(0, 1, 600)[:, None]
    edges = [a + (b - a) * shares for a, b in itertools.combinations(corners, 2) if (a != b).sum() == 1]
    curves, middles = projected_by_opencv(edges, camera), np.reshape(lines, (-1, 2, 2)).mean(axis=1)
    distances = np.linalg.norm(curves[:, None] - middles, axis=2)
    assert distances.min(axis=0).max() < 0.1 and distances.min(axis=1).max() < 2


def test_an_antialiased_resize_before_a_small_camera_averages_and_changes_no_camera(tmp_path):
    stripes = np.tile(np.uint8([255, 0, 0, 0])[:, None], (48, 16, 3))
    source = gtpipe.write(tmp_path / "stripes", [{"camera": WIDE, "rgb": stripes}]).destination
    small = step("to_camera", width=8, height=6, K=[[2, 0, 3.5], [0, 2, 2.5], [0, 0, 1]], distortion=[0.1, 0, 0, 0, 0])
    [plain], [smooth] = run(source, small), run(source, step("resize", scale=0.25, antialias=True), small)
    assert np.ptp(plain["rgb"]) > 100 and np.abs(smooth["rgb"] - 255 / 4).max() < 2
    assert plain["camera"] == smooth["camera"]


@pytest.mark.slow
def test_a_stored_lens_is_honoured_also_among_pinholes_and_older_datasets(few, tmp_path):
    later = step("random_flip", probability=1), step("points", output="made")
    lens = gtpipe.process(few, tmp_path / "lens", [BROWN], backend="cpu").destination
    assert gtpipe.open(lens)[0]["camera"]["distortion"] == BROWN["distortion"]
    older = Path(__file__).parents[2] / "golden" / "2-packed"
    merged = gtpipe.convert([lens, older], tmp_path / "merged").destination
    expected = [*run(few, BROWN, *later), *run(older, *later)]
    rows = sorted(run(merged, *later, size=1), key=lambda row: row["camera"]["distortion"] is None)
    for row, wanted in zip(rows, expected, strict=True):
        assert row["camera"] == wanted["camera"]
        np.testing.assert_array_equal(row["made"], wanted["made"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["brown", "fisheye", "level"])
def test_validate_finds_nothing_wrong_unless_the_record_loses_its_distortion(few, tmp_path, name):
    result = gtpipe.process(few, tmp_path / "out", CHAINS[name], backend="cpu").destination
    assert gtpipe.validate(result).findings == []
    if name != "level":
        pinhole = {"projection": "perspective", "distortion": None}
        rows = [{**row, "camera": row["camera"] | pinhole} for row in gtpipe.open(result)]
        wrong = gtpipe.write(tmp_path / "wrong", rows, kinds=dict(gtpipe.open(result).schema)).destination
        assert any("from where their positions project" in each.message for each in gtpipe.validate(wrong).findings)


def test_a_point_cloud_honours_the_lens_and_formats_without_one_refuse(few, tmp_path):
    keep = {"keep": ["rgb", "depth", "camera"], "step": [step("planar_depth"), FISHEYE]}
    export = gtpipe.process(few[:1], tmp_path / "ply", keep, to="ply", backend="cpu").destination
    [row] = run(few[:1], *keep["step"])
    body = next(export.rglob("*.ply")).read_bytes().partition(b"end_header\n")[2]
    points = np.frombuffer(body, [("xyz", "<f4", 3), ("rgb", "u1", 3)])["xyz"]
    assert np.abs(projected_by_opencv(points, row["camera"], "opencv") - pixel_centres(row["depth"] > 0)).max() < 0.01
    for format in ("kitti", "bop", "solo"):
        with pytest.raises(GtpipeError, match="lens distortion"):
            gtpipe.process(few, tmp_path / format, [BROWN], to=format, backend="cpu")
    with pytest.raises(GtpipeError, match="needs a pinhole"):
        run(few, BROWN, step("disparity", baseline=0.1))
    with pytest.raises(GtpipeError, match="fx alone gives no rays"):
        run(few, BROWN, step(over_focal_length, input=["rgb", "camera"], output="scaled"))


@pytest.mark.parametrize("name", ["packed", "plain", "2-packed"])
def test_an_older_dataset_takes_distorted_cameras_in_an_append(tmp_path, name):
    older = Path(__file__).parents[2] / "golden" / name
    camera = WIDE | {"projection": "opencv", "distortion": BROWN["distortion"]}
    lens = gtpipe.write(tmp_path / "lens", [{"camera": camera}]).destination
    gtpipe.convert(lens, shutil.copytree(older, tmp_path / "data"), append=True)
    found = [row["camera"]["distortion"] for row in gtpipe.open(tmp_path / "data")]
    assert sorted(found, key=bool) == [None, None, BROWN["distortion"]]


def test_a_fisheye_that_sees_past_a_right_angle_gives_no_nan_in_any_layout(few):
    wide = FISHEYE | {"K": [[40.0, 0, 74.5], [0, 40.0, 54.5], [0, 0, 1]]}
    steps = step("normalize", output="image"), wide, *map(step, ["planar_depth", "points", "project_boxes3d"])
    for row in run(few[:2], *steps, step("normals_from_depth", output="slopes")):
        assert all(np.isfinite(row[name]).all() for name in ("image", "depth", "points", "slopes"))
        assert row["rgb"][55, 75].any() and not row["rgb"][0, 0].any()
        np.testing.assert_allclose(row["image"].transpose(1, 2, 0), row["rgb"] / 255, atol=0.51 / 255)


@pytest.mark.parametrize("axes", ["unity", "opengl"])
def test_a_level_camera_sees_the_same_world(few, axes):
    def in_world(row, box):
        turn = rotation(row["camera"]["rotation"])
        return np.c_[turn @ rotation(box["rotation"]), turn @ box["translation"]]

    first = step("axes", to=axes), step("affine", angle=12)
    for old, new in zip(run(few, *first), run(few, *first, LEVEL), strict=True):
        before, after = (rotation(each["camera"]["rotation"]) for each in (old, new))
        np.testing.assert_allclose(after[:, 1], [0, 1, 0], atol=1e-7)
        assert np.arctan2(*after[[0, 2], 2]) == pytest.approx(np.arctan2(*before[[0, 2], 2]))
        assert old["camera"]["position"] == new["camera"]["position"] and new["boxes3d"]
        for box in new["boxes3d"]:
            expected = in_world(old, by_id(old["boxes3d"])[box["instance_id"]])
            np.testing.assert_allclose(in_world(new, box), expected, atol=1e-6)


def test_levelling_turns_normals_with_the_camera(few):
    """The ground faces straight up."""
    [row] = run(few[:1], step("affine", angle=12), LEVEL, step("normals"))
    ground = (row["instance"] == 0) & (row["depth"] > 0)
    np.testing.assert_allclose(np.median(row["normal"][ground], axis=0), [0, 1, 0], atol=0.003)
    assert unprojected(row)[ground][:, 1] == pytest.approx(-row["camera"]["position"][1], rel=0.2)


def test_kitti_holds_an_upright_box_exactly_once_the_camera_is_level(tmp_path):
    """The camera looks down by 20 degrees at a box that stands 6 m ahead and 2 m below it."""
    sin, cos = np.sin(np.radians([10, 20])), np.cos(np.radians([10, 20]))
    camera = {"width": 64, "height": 48, "fx": 60.0, "fy": 60.0, "cx": 32.0, "cy": 24.0, "projection": "perspective"}
    box = {"instance_id": 1, "label_id": 1, "label": "car", "size": [1, 1.5, 2], "rotation": [-sin[0], 0, 0, cos[0]]}
    shares = {"percent_visible": 0.7, "percent_in_frame": 1.0, "visibility_in_frame": 0.7}
    row = {
        "rgb": np.full((48, 64, 3), 99, np.uint8),
        "camera": camera | {"position": [0, 2, 0], "rotation": [sin[0], 0, 0, cos[0]]},
        "boxes3d": [box | {"translation": [0.5, 6 * sin[1] - 2 * cos[1], 6 * cos[1] + 2 * sin[1]]}],
        "occlusion": [{"instance_id": 1, **shares}],
    }
    source = gtpipe.write(tmp_path / "source", [row]).destination
    with pytest.raises(GtpipeError, match=r"leans 20 degrees.*level_camera"):
        gtpipe.convert(source, tmp_path / "leaning", to="kitti")
    export = gtpipe.process(source, tmp_path / "kitti", [LEVEL], to="kitti", backend="cpu").destination
    fields = next(export.rglob("label_2/*.txt")).read_text().split()
    assert fields[:3] == ["car", "0.00", "1"]
    assert list(map(float, fields[8:])) == pytest.approx([1.5, 1, 2, 0.5, 2.75, 6, -np.pi / 2], abs=1e-4)
    [level], [fixed] = run(source, LEVEL), run(source, LEVEL | {"recenter": False})
    assert level["camera"]["cy"] == pytest.approx(24 - 60 * sin[1] / cos[1]) and fixed["camera"]["cy"] == 24
    assert fixed["occlusion"][0]["percent_visible"] is None  # the box now reaches below the frame


@pytest.mark.parametrize("size", [{"width": 192, "height": 144}, SIZE])
def test_one_of_gives_each_row_one_lens(stored, size):
    lenses = step("one_of", steps=[each | size for each in (BROWN, FISHEYE, step("to_camera"))])
    rows = run(stored, lenses, step("points"), columns=["camera", "keypoints", "points"], seed=1)
    assert {row["camera"]["projection"] for row in rows} >= {"opencv", "opencv_fisheye"}
    for row in rows:
        has_surface = row["points"][..., 2] > 0
        places = projected_by_opencv(row["points"][has_surface], row["camera"])
        assert np.abs(places - pixel_centres(has_surface)).max() < 0.01
        for point in joints_of(row):
            place = projected_by_opencv(point["position"], row["camera"])[0]
            assert place == pytest.approx([point["x"], point["y"]], abs=0.01)


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ([step("to_camera", K=K)], "needs 'width' and 'height'"),
        ([step("to_camera", **SIZE, K=np.transpose(K))], "must be"),
        ([step("to_camera", **SIZE, K=[[150, 0.3, 77], *K[1:]])], "skew"),
        ([step("to_camera", distortion=[0.1, 0, 0, 0])], "both models"),
        ([step("to_camera", distortion=[0.1, 0])], "has 2 numbers"),
        ([step("to_camera", distortion=np.ones((1, 5)), model="fisheye")], "has 5 numbers"),
        ([step("to_camera", distortion=[0.1] * 12)], "thin-prism"),
        ([step("drop", input="camera"), BROWN], "camera"),
        ([step("disparity"), LEVEL], "Make it after this step"),
    ],
)
def test_what_cannot_work_is_refused_in_the_plan(stored, steps, words):
    with pytest.raises(PipelineError, match=words):
        gtpipe.batches(stored, steps)
