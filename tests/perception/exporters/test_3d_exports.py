"""KITTI, BOP, PLY and depth images, against the positions that the sample's ray-caster recorded."""

import itertools
import json
import math

import cv2
import numpy as np
import pytest
import trimesh
from PIL import Image
from scenes import by_id, capture, paired, sources, stripes, summary, written
from small_runs import write_solo

import gtpipe
from gtpipe.errors import DataError, UsageError

SIGNS = np.array(list(itertools.product((-0.5, 0.5), repeat=3)))


def assert_covers(corners, matrix, pixels):
    """`matrix` puts a pixel's centre at a whole number."""
    projected = corners @ matrix.T
    hull = cv2.convexHull(np.float32(projected[:, :2] / projected[:, 2:]))
    outermost = cv2.convexHull(np.float32(np.argwhere(pixels)[:, ::-1]))[:, 0]
    assert min(cv2.pointPolygonTest(hull, point.tolist(), True) for point in outermost) > -0.02


def kitti_objects(out, line):
    stem = line["file"][-10:-4]
    calibration = dict(row.split(": ") for row in (out / f"training/calib/{stem}.txt").read_text().splitlines())
    assert list(calibration) == ["P0", "P1", "P2", "P3", "R0_rect", "Tr_velo_to_cam", "Tr_imu_to_velo"]
    matrices = {name: np.array(text.split(" "), float).reshape(3, -1) for name, text in calibration.items()}
    rows = [row.split(" ") for row in (out / f"training/label_2/{stem}.txt").read_text("utf-8").splitlines()]
    return matrices, [(row[0], *map(float, row[1:])) for row in rows]


def upright_scene(yaws):
    """A box of 1.8 x 1.5 x 4 m for each yaw, with a mask found by casting rays at it."""
    u, v = np.meshgrid(np.arange(320) + 0.5, np.arange(120) + 0.5)
    rays = np.dstack([(u - 160) / 150, (60 - v) / 150, np.ones_like(u)])
    for yaw in yaws:
        centre, size = np.array([2, -0.85, 10]), np.array([1.8, 1.5, 4])
        turn = np.array([[math.cos(yaw), 0, math.sin(yaw)], [0, 1, 0], [-math.sin(yaw), 0, math.cos(yaw)]])
        reach = np.array([(centre @ turn + side * size / 2) / (rays @ turn) for side in (-1, 1)])
        mask = (reach.min(axis=0).max(axis=2) < reach.max(axis=0).min(axis=2)) * 1
        box = {"instance_id": 1, "label_id": 3, "label": "Car", "translation": centre.tolist(), "size": size.tolist()}
        row = capture(
            mask, {1: 3}, {3: "Car"}, boxes3d=[box | {"rotation": [0, math.sin(yaw / 2), 0, math.cos(yaw / 2)]}]
        )
        row["camera"] |= {"fx": 150.0, "fy": 150.0}
        yield row


@pytest.mark.parametrize("axes", ["unity", "opengl"])
def test_kitti_boxes_reproject_onto_the_masks(axes, tmp_path):
    data = written(tmp_path / "data", list(upright_scene([0, 0.5, 2, -2.7])), {3: "Car"})
    result = gtpipe.process(data, out := tmp_path / "out", [{"use": "axes", "to": axes}], to="kitti", backend="cpu")
    assert not result.warnings and any("occlusion 3" in note for note in result.notes)
    assert (out / "ImageSets/train.txt").read_text() == "000000\n000001\n000002\n000003\n"
    for line, source in paired(out, data):
        matrices, [(*_, height, width, length, x, y, z, yaw)] = kitti_objects(out, line)
        turn = np.array([[math.cos(yaw), 0, math.sin(yaw)], [0, 1, 0], [-math.sin(yaw), 0, math.cos(yaw)]])
        corners = (SIGNS * [length, height, width]) @ turn.T + [x, y - height / 2, z]
        assert_covers(corners, matrices["P2"][:, :3], source["instance"].numpy())
    [(name, *values)] = kitti_objects(out, sources(out)[0])[1]
    assert name == "Car"
    np.testing.assert_allclose(values[:3] + values[7:], [0, 3, -1.77, 1.5, 1.8, 4, 2, 1.6, 10, -1.57], atol=0.005)


def test_kitti_has_its_test_split_under_testing(tmp_path):
    rows = [
        row | {"split": split} for row, split in zip(upright_scene([0, 1, 2]), ["train", "val", "test"], strict=True)
    ]
    out = gtpipe.convert(written(tmp_path / "data", rows, {3: "Car"}), tmp_path / "out", to="kitti").destination
    for folder, stems in {"training": ["000000", "000001"], "testing": ["000002"]}.items():
        for kind in ("image_2", "calib", "label_2"):
            assert sorted(file.stem for file in (out / folder / kind).iterdir()) == stems
    assert (out / "ImageSets/test.txt").read_text() == "000002\n"


def test_kitti_counts_an_unseen_object_once(tmp_path):
    [row] = upright_scene([0])
    row["boxes2d"][0]["x"], row["instance"][:] = 400.0, 0
    result = gtpipe.convert(written(tmp_path / "data", [row], {3: "Car"}), tmp_path / "out", to="kitti")
    left_out = [note for note in result.notes if "left out" in note]
    assert left_out == ["Objects left out, since nothing of them is in the image: 1."]


def test_kitti_takes_tilted_boxes_only_on_request_and_writes_lidar(sample, tmp_path):
    with pytest.raises(UsageError, match=r"leans.*`upright=True`"):
        gtpipe.convert(sample, tmp_path / "out", to="kitti", on_error="skip")
    out = gtpipe.convert(sample, tmp_path / "out", to="kitti", lidar=True, upright=True).destination
    for line, source in paired(out, sample):
        matrices, rows = kitti_objects(out, line)
        for row, id_ in zip(rows, line["instance_ids"], strict=True):
            box, seen = by_id(source["boxes3d"])[id_], by_id(source["occlusion"])[id_]
            assert row[0] == box["label"].replace(" ", "_")
            assert row[1] == pytest.approx(1 - seen["percent_in_frame"], abs=0.006)
            assert row[2] == np.digitize(seen["visibility_in_frame"], [0.95, 0.5])
            np.testing.assert_allclose([row[11], row[8] / 2 - row[12], row[13]], box["translation"], atol=2e-4)
        lidar = np.fromfile(out / f"training/velodyne/{line['file'][-10:-4]}.bin", "<f4").reshape(-1, 4)
        truth = source["position"].numpy()
        seen = lidar[:, :3] @ matrices["Tr_velo_to_cam"][:, :3].T
        np.testing.assert_allclose(seen, truth[truth.any(axis=2)] * [1, -1, 1], rtol=2e-3, atol=2e-3)


def bop_tables(out, line):
    scene, image = (out / line["file"]).parents[1], int((out / line["file"]).stem)
    names = "scene_camera", "scene_gt", "scene_gt_info"
    return scene, image, *(json.loads((scene / f"{name}.json").read_text())[str(image)] for name in names)


def check_bop(out, margin, share=1):
    """From the export's own files alone. Returns how many objects were checked."""
    count = 0
    for line in sources(out):
        scene, image, camera, poses, infos = bop_tables(out, line)
        matrix = np.reshape(camera["cam_K"], (3, 3))
        depth = np.asarray(Image.open(scene / f"depth/{image:06}.png")) * camera["depth_scale"]
        for place, (pose, info) in enumerate(zip(poses, infos, strict=True)):
            pixels = np.asarray(Image.open(scene / f"mask_visib/{image:06}_{place:06}.png"))
            turn, size = np.reshape(pose["cam_R_m2c"], (3, 3)), np.array(pose["box_size"])
            assert np.linalg.det(turn) == pytest.approx(1) and (pixels == 255).sum() == info["px_count_visib"]
            v, u = np.nonzero(pixels)
            if len(v):
                assert info["bbox_visib"] == [u.min(), v.min(), np.ptp(u), np.ptp(v)]
                points = np.c_[u, v, np.ones(len(u))] @ np.linalg.inv(matrix).T * depth[v, u, None]
                assert (np.abs((points - pose["cam_t_m2c"]) @ turn) <= size / 2 + margin).all(axis=1).mean() >= share
                count += 1
    return count


@pytest.mark.parametrize("axes", ["unity", "opencv", "opengl"])
def test_bop_poses_hold_their_masks_and_their_depth(axes, sample, tmp_path):
    gtpipe.process(sample, out := tmp_path / "out", [{"use": "axes", "to": axes}], to="bop", backend="cpu")
    assert check_bop(out, margin=1) > 80
    assert sorted(path.name for path in (out / "train").iterdir()) == ["000000", "000001", "000002", "000003"]
    for line, source in paired(out, sample):
        _, _, camera, poses, infos = bop_tables(out, line)
        turn, (x, y, z) = np.reshape(camera["cam_R_w2c"], (3, 3)), source["camera"]["position"]
        np.testing.assert_allclose(turn @ [x, z, y] * -1000, camera["cam_t_w2c"], atol=1e-6)
        a, b, c, w = source["camera"]["rotation"]
        forward = [2 * (a * c + b * w), 1 - 2 * (a * a + b * b), 2 * (b * c - a * w)]
        np.testing.assert_allclose([*turn[2], np.linalg.det(turn)], [*forward, 1], atol=1e-5)
        assert turn[1, 2] < -0.9  # the world's z is up
        for pose, info in zip(poses, infos, strict=True):
            corners = SIGNS * pose["box_size"] @ np.reshape(pose["cam_R_m2c"], (3, 3)).T + pose["cam_t_m2c"]
            assert_covers(
                corners, np.reshape(camera["cam_K"], (3, 3)), source["instance"].numpy() == pose["instance_id"]
            )
            assert info["visib_fract"] == by_id(source["occlusion"])[pose["instance_id"]]["percent_visible"]


def test_bop_takes_crops(sample, tmp_path):
    crops = [{"use": "crop_objects", "width": 16, "height": 16, "alone": True}]
    result = gtpipe.process(sample, out := tmp_path / "out", crops, to="bop", backend="cpu")
    assert result.written == len(list(out.glob("train/*/mask_visib/*.png"))) > 80
    assert all(bop_tables(out, line)[3][0]["instance_id"] == line["object"] for line in sources(out))


def test_groceries_poses_hold_their_depth(real_data, tmp_path):
    out = gtpipe.convert(real_data / "solo-groceries", tmp_path / "out", to="bop", depth_scale=0.1).destination
    # In four objects, a few pixels of the mask have the depth of something else.
    assert check_bop(out, margin=0.2, share=0.95) > 170


def test_an_orthographic_camera_is_refused(real_data, tmp_path):
    with pytest.raises(DataError, match="orthographic"):
        gtpipe.convert(real_data / "legacy-cube-3d", tmp_path / "out", to="bop")


@pytest.mark.parametrize("pick", [(), ("depth", "range")])
def test_trimesh_reads_the_points(pick, sample, tmp_path):
    out = gtpipe.convert(sample, tmp_path / "out", to="ply", pick=pick).destination
    names = {0: None} | {each["id"]: each["name"] for each in summary(out)["classes"]}
    for line, source in paired(out, sample):
        cloud, truth = trimesh.load(out / line["file"]), source["position"].numpy()
        kept, fields = truth.any(axis=2), cloud.metadata["_ply_raw"]["vertex"]["data"]
        np.testing.assert_allclose(cloud.vertices, truth[kept] * [1, -1, 1], rtol=2e-3, atol=2e-3)
        np.testing.assert_array_equal(cloud.colors[:, :3], source["rgb"].numpy()[kept])
        np.testing.assert_array_equal(fields["instance"], source["instance"].numpy()[kept])
        for box in source["boxes2d"]:
            assert {names[each] for each in fields["label"][fields["instance"] == box["instance_id"]]} == {box["label"]}
        normals = np.c_[fields["nx"], fields["ny"], fields["nz"]]
        np.testing.assert_allclose(np.linalg.norm(normals, axis=1), 1, atol=1e-5)
        assert ((normals * cloud.vertices).sum(axis=1) < 0.05).all()  # they face the camera


def test_points_in_the_world_have_the_ground_level(sample, tmp_path):
    steps = {"keep": ["points", "instance"], "step": [{"use": "points", "frame": "world"}]}
    out = gtpipe.process(sample, tmp_path / "out", steps, to="ply", backend="cpu").destination
    fields = trimesh.load(out / sources(out)[0]["file"]).metadata["_ply_raw"]["vertex"]["data"]
    assert np.ptp(fields["y"][fields["instance"] == 0]) < 0.01 and fields["y"].max() > fields["y"].min() + 1


def test_class_masks_and_depth_as_images(sample, tmp_path):
    out = gtpipe.convert(sample, tmp_path / "out", to="images", depth_scale=2).destination
    labels = gtpipe.open(sample).labels("semantic")
    for line, source in paired(out, sample):
        classes, depth = (np.asarray(Image.open(out / line["file"].replace("images", to))) for to in ("masks", "depth"))
        assert (classes.dtype, depth.dtype) == (np.uint8, np.uint16)
        names = {0: None} | {each["id"]: each["name"] for each in summary(out)["classes"]}
        for number, id_ in np.unique([classes.ravel(), source["semantic"].numpy().ravel()], axis=1).T:
            assert names[number] == labels.get(id_)
        np.testing.assert_allclose(depth / 500, source["position"].numpy()[..., 2], rtol=1e-3, atol=1e-3)


def test_no_surface_is_written_as_none_and_ignored_pixels_stay_apart(tmp_path):
    row = stripes(labels := {4: "a", 9: "b"}) | {"depth": np.full((24, 32), 65.5, np.float32)}
    row["depth"][0, :5], row["instance"][0, 0] = [100, 1e-4, np.inf, np.nan, -1], -1
    data, out = written(tmp_path / "data", [row], labels), tmp_path / "out"
    with pytest.raises(UsageError, match=r"reaches 100 m.*`depth_scale=2`"):
        gtpipe.convert(data, out, to="images", on_error="skip")
    gtpipe.convert(data, out, to="images", depth_scale=2)
    classes, depth = (np.asarray(Image.open(*out.glob(f"{folder}/train/*"))) for folder in ("masks", "depth"))
    assert depth[0, :6].tolist() == [50000, 1, 0, 0, 0, 32750] and np.unique(classes).tolist() == [0, 1, 2, 255]


def test_bop_gives_each_image_a_depth_scale_that_fits(tmp_path):
    metres = 10, 900
    rows = [
        row | {"depth": np.full((120, 320), far, np.float32)}
        for row, far in zip(upright_scene([0, 1]), metres, strict=True)
    ]
    data = written(tmp_path / "data", rows, {3: "Car"})
    out = gtpipe.convert(data, tmp_path / "out", to="bop").destination
    for line, far, scale in zip(sources(out), metres, (1, 14), strict=True):
        scene, image, camera, *_ = bop_tables(out, line)
        assert camera["depth_scale"] == scale
        np.testing.assert_allclose(
            np.asarray(Image.open(scene / f"depth/{image:06}.png"), int) * scale, far * 1000, atol=7
        )
    with pytest.raises(UsageError, match="`depth_scale=14"):
        gtpipe.convert(data, tmp_path / "fixed", to="bop", depth_scale=1)


def test_kitti_leaves_out_a_hidden_object_and_marks_one_with_no_3d_box(tmp_path):
    hidden, unposed = upright_scene([0, 0])
    hidden["boxes3d"] += [hidden["boxes3d"][0] | {"instance_id": 2, "translation": [4, -1.7, 20], "size": [1, 1, 1]}]
    unposed["boxes3d"] = []
    data = written(tmp_path / "data", [hidden, unposed], {3: "Car"})
    out = gtpipe.convert(data, tmp_path / "kitti", to="kitti").destination
    [car], [other] = (kitti_objects(out, line)[1] for line in sources(out))
    assert (car[0], car[13], other[0], other[4:8]) == ("Car", 10, "DontCare", car[4:8])
    result = gtpipe.convert(data, tmp_path / "bop", to="bop")
    assert result.written == 1 and "has no 3D box" in result.skipped[0].reason
    assert [each["px_count_visib"] > 0 for each in bop_tables(tmp_path / "bop", *sources(tmp_path / "bop"))[4]] == [
        True,
        False,
    ]


def test_bop_takes_an_object_for_clutter_only_if_its_class_never_has_a_pose(tmp_path):
    def without_the_cone(frame):
        [record] = (each for each in frame.captures[0]["annotations"] if each["id"] == "boxes3d")
        del record["values"][1 if frame.number in frames else 2 :]

    frames = 0, 1
    run = write_solo(tmp_path / "never", ["boxes", "boxes3d"], sequences=2, edit=without_the_cone)
    assert gtpipe.convert(run, tmp_path / "out", to="bop").written == 2
    frames = (1,)
    run = write_solo(tmp_path / "once", ["boxes", "boxes3d"], sequences=2, edit=without_the_cone)
    with pytest.raises(DataError, match=r"sequence 1.*'cone' that has no 3D box"):
        gtpipe.convert(run, tmp_path / "refused", to="bop")


def test_bop_refuses_mirrored_objects(sample, tmp_path):
    with pytest.raises(UsageError, match="mirrored"):
        gtpipe.process(sample, tmp_path / "out", [{"use": "flip"}], to="bop", dry_run=True)


def test_depth_that_a_step_changed_is_exported_and_not_what_it_outdates(sample, tmp_path):
    steps = [{"use": "planar_depth"}, {"use": "ops.clip", "input": "depth", "output": "depth", "min": 0.0, "max": 1.0}]
    ply, images = (
        gtpipe.process(sample, tmp_path / to, steps, to=to, backend="cpu").destination for to in ("ply", "images")
    )
    assert {np.asarray(Image.open(path)).max() for path in images.glob("depth/*/*")} == {1000}
    assert {trimesh.load(path).vertices[:, 2].max() for path in ply.glob("*/*.ply")} == {1}
    clipped = gtpipe.process(sample, tmp_path / "clipped", steps, backend="cpu").destination
    merged = gtpipe.convert([clipped, sample], tmp_path / "merged", to="images").destination
    farthest = [np.asarray(Image.open(path)).max() for path in merged.glob("depth/*/*")]
    assert len(farthest) == 16 and farthest.count(1000) == 8 and max(farthest) > 2000


def test_ply_takes_the_points_that_a_step_made_before_the_renderers_own(real_data, tmp_path):
    """The run names files of positions that it does not have."""
    source = real_data / "solo-groceries"
    result = gtpipe.process(source, tmp_path / "out", [{"use": "points"}], to="ply", backend="cpu")
    assert (result.written, "points" in result.schema, "position" in result.schema) == (2, True, False)
