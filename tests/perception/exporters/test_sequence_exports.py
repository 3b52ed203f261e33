"""MOT, nerfstudio, and the cameras of `--to images`."""

import configparser
import json

import cv2
import numpy as np
import pytest
from PIL import Image
from rows import extents
from scenes import holed_video, paired, stripes, summary, written
from stepping import rotation, step

import gtpipe
from gtpipe.errors import DataError, UsageError

LABELS = {1: "a", 5: "b"}
BROWN, FISHEYE = [-0.2, 0.05, 0.001, -0.002, 0.01], [0.1, -0.02, 0.003, 0.001]


def video(path, count=4, change=lambda row: row):
    keys = ({"run": "run", "sequence": 0, "step": at, "sensor": "camera"} for at in range(count))
    return written(path, [change(stripes(LABELS) | each) for each in keys], LABELS)


def with_lens(projection, distortion):
    return lambda row: row | {"camera": row["camera"] | {"projection": projection, "distortion": distortion}}


def table(file):
    return np.loadtxt(file, delimiter=",", ndmin=2)


def read(file):
    return json.loads(file.read_text())


def test_mot_has_a_sequence_for_each_camera_and_counts_pixels_from_1(sample, tmp_path):
    out = gtpipe.convert(sample, tmp_path / "out", to="mot").destination
    header, *names = (out / "seqmaps/train.txt").read_text().split()
    assert header == "name" and sorted(names) == sorted(each.name for each in (out / "train").iterdir())
    assert len(names) == 4
    numbers = {each["name"]: each["id"] for each in summary(out)["classes"]}
    for line, source in paired(out, sample):
        folder, frame = (out / line["file"]).parents[1], source["step"] + 1
        (info := configparser.ConfigParser()).read(folder / "seqinfo.ini")
        assert line["file"].endswith(f"{info['Sequence']['imDir']}/{frame:06}{info['Sequence']['imExt']}")
        assert [info.getint("Sequence", name) for name in ("seqLength", "imWidth", "imHeight")] == [2, 192, 144]
        targets, classes = table(folder / "gt/gt.txt"), table(folder / "gt/gt_classes.txt")
        assert (targets[:, 6:8] == 1).all() and (np.delete(targets, 7, 1) == np.delete(classes, 7, 1)).all()
        own = {int(each[1]): each for each in classes if each[0] == frame}
        boxes = {id_: tuple(each[2:6] - [1, 1, 0, 0]) for id_, each in own.items()}
        assert boxes == extents(source["instance"].numpy())
        assert all(own[each["instance_id"]][7] == numbers[each["label"]] for each in source["boxes2d"])
        shares = {each["instance_id"]: each["percent_visible"] for each in source["occlusion"]}
        assert [each[8] for each in own.values()] == pytest.approx([shares[id_] for id_ in own], abs=1e-5)


def test_mot_numbers_the_chosen_frames_and_takes_their_rate_from_the_timestamps(tmp_path):
    data = holed_video(tmp_path / "data", [], 6)
    out = gtpipe.convert(data, tmp_path / "out", to="mot", where="step % 2 = 1", jpeg=True).destination
    [folder] = (out / "train").iterdir()
    assert sorted(each.name for each in (folder / "img1").iterdir()) == ["000001.jpg", "000002.jpg", "000003.jpg"]
    assert table(folder / "gt/gt.txt")[:, [0, 1, 8]].tolist() == [[at, id_, -1] for at in (1, 2, 3) for id_ in (1, 2)]
    assert "frameRate=15\n" in (folder / "seqinfo.ini").read_text()


@pytest.mark.parametrize("lost", [(0,), (1,), (39,), (0, 3, 4, 31, 35)])
def test_mot_closes_the_gaps_that_skipped_captures_leave(lost, tmp_path):
    data = holed_video(tmp_path / "data", lost)
    result = gtpipe.convert(data, tmp_path / "out", to="mot")
    [folder], kept = (result.destination / "train").iterdir(), [at for at in range(40) if at not in lost]
    images = sorted((folder / "img1").iterdir())
    assert [(int(each.stem), Image.open(each).getpixel((0, 0))[0]) for each in images] == list(enumerate(kept, 1))
    assert table(folder / "gt/gt.txt")[::2, 0].tolist() == list(range(1, len(kept) + 1))
    assert [(line["step"], result.destination / line["file"]) for line, _ in paired(result.destination, data)] == list(
        zip(kept, images, strict=True)
    )
    info = (folder / "seqinfo.ini").read_text()
    assert f"seqLength={len(kept)}\n" in info and "frameRate=30\n" in info
    assert any("jump in time" in note for note in result.notes) == (lost not in [(0,), (39,)])
    assert not any("frameRate" in note for note in result.notes)
    gtpipe.convert(data, result.destination, to="mot", overwrite=True)  # which refuses files that are not as listed


def test_mot_closes_the_gaps_of_a_filter_and_of_rows_chosen_in_any_order(tmp_path):
    data = holed_video(tmp_path / "data", [1], 4)
    steps = [step("filter_frames", has="boxes2d")]
    filtered = gtpipe.process(data, tmp_path / "filtered", steps, to="mot", backend="cpu")
    chosen = gtpipe.convert(gtpipe.open(data)[[3, 0, 2]], tmp_path / "chosen", to="mot")
    for result in filtered, chosen:
        images = sorted(result.destination.glob("train/*/img1/*"))
        assert [(int(each.stem), Image.open(each).getpixel((0, 0))[0]) for each in images] == [(1, 0), (2, 2), (3, 3)]


def test_mot_refuses_a_flip_of_some_frames_of_a_video(tmp_path):
    data, options = video(tmp_path / "data"), {"to": "mot", "backend": "cpu"}
    with pytest.raises(UsageError, match="same_for = 'sequence'"):
        gtpipe.process(data, tmp_path / "out", [step("random_flip")], **options)
    out = gtpipe.process(data, tmp_path / "out", [step("random_flip", same_for="sequence")], **options).destination
    [info] = out.glob("train/*/seqinfo.ini")
    assert "seqLength=4" in info.read_text() and "frameRate" not in info.read_text()


def test_mot_refuses_ids_that_do_not_last(sample, tmp_path):
    bop = gtpipe.convert(sample, tmp_path / "bop", to="bop").destination
    with pytest.raises(UsageError, match="ids that last"):
        gtpipe.convert(bop, tmp_path / "out", to="mot")


def test_mot_takes_a_yolo_folder_only_if_it_lists_the_ids(tmp_path):
    yolo = gtpipe.convert(video(tmp_path / "data"), tmp_path / "yolo", to="yolo").destination
    [truth] = gtpipe.convert(yolo, tmp_path / "out", to="mot").destination.glob("*/*/gt/gt.txt")
    assert table(truth)[:, :2].tolist() == [[frame, id_] for frame in (1, 2, 3, 4) for id_ in (1, 2)]
    for name in "export.json", "sources.jsonl":
        (yolo / name).unlink()
    with pytest.raises(UsageError, match="ids that last"):
        gtpipe.convert(yolo, tmp_path / "refused", to="mot")


@pytest.mark.parametrize("steps", [[], [step("gamma", gamma=1)]])
def test_mot_makes_no_track_of_a_region_of_the_semantic_mask(steps, tmp_path):
    def unboxed(row):
        semantic = np.choose(row.pop("instance"), [0, *LABELS]).astype(np.int32)
        del row["instances"]
        return row | {"semantic": semantic} | ({"boxes2d": []} if row["step"] == 1 else {})

    data, out = video(tmp_path / "data", change=unboxed), tmp_path / "out"
    result = gtpipe.process(data, out, steps, to="mot", backend="cpu") if steps else gtpipe.convert(data, out, to="mot")
    [truth] = out.glob("*/*/gt/gt.txt")
    assert result.written == 3 and set(table(truth)[:, 1]) == {1, 2}


def assert_objects_lie_in_their_boxes(source, world):
    """`world` has each pixel's point, in the right-handed world with z up."""
    camera = source["camera"]
    points = (world[..., [0, 2, 1]] - camera["position"]) @ rotation(camera["rotation"])
    for box in source["boxes3d"]:
        local = (points[source["instance"].numpy() == box["instance_id"]] - box["translation"]) @ rotation(
            box["rotation"]
        )
        assert (np.abs(local) < np.divide(box["size"], 2) + 0.002).all()
    ground = (source["instance"].numpy() == 0) & (points[..., 2] > 1e-6)
    assert ground.sum() > 1000 and np.abs(world[ground][:, 2]).max() < 0.002


@pytest.mark.parametrize("steps", [[], [step("axes", to="opencv")]])
def test_nerfstudios_rays_and_depth_give_the_scene(steps, sample, tmp_path):
    out = gtpipe.process(sample, tmp_path / "out", steps or None, to="nerfstudio", backend="cpu").destination
    [whole_run] = out.glob("solo-*.json")
    frames = {each["file_path"]: each for each in read(whole_run)["frames"]}
    for line, source in paired(out, sample):
        frame, scene = frames[line["file"]], line["file"].split("/")[0]
        own = [
            each for each in read(out / scene / "transforms.json")["frames"] if line["file"].endswith(each["file_path"])
        ]
        assert [each["transform_matrix"] for each in own] == [frame["transform_matrix"]]
        v, u = np.indices((frame["h"], frame["w"])) + 0.5
        rays = np.dstack([(u - frame["cx"]) / frame["fl_x"], (frame["cy"] - v) / frame["fl_y"], -np.ones_like(u)])
        pose, depth = np.array(frame["transform_matrix"]), np.asarray(Image.open(out / frame["depth_file_path"])) / 1000
        assert np.linalg.det(pose) == pytest.approx(1)
        assert_objects_lie_in_their_boxes(source, (rays * depth[..., None]) @ pose[:3, :3].T + pose[:3, 3])
    assert len((out / "train.txt").read_text().split()) == 2


def test_nerfstudio_lists_the_splits_of_a_scene_that_has_several(tmp_path):
    data = video(tmp_path / "data", change=lambda row: row | {"split": "val" if row["step"] == 3 else "train"})
    out = gtpipe.convert(data, tmp_path / "out", to="nerfstudio").destination
    [content] = map(read, out.glob("*/transforms.json"))
    files = [each["file_path"] for each in content["frames"]]
    assert [content[f"{split}_filenames"] for split in ("train", "val", "test")] == [files[:3], files[3:], files[3:]]


def test_nerfstudio_skips_a_capture_without_a_pose_and_refuses_random_flips(tmp_path):
    def unposed(row):
        return row | {"camera": row["camera"] | {"position": None}} if row["step"] == 1 else row

    data = video(tmp_path / "data", change=unposed)
    result = gtpipe.convert(data, tmp_path / "out", to="nerfstudio")
    assert (result.written, result.skipped[0].reason) == (3, "its camera has no pose")
    with pytest.raises(UsageError, match="after 'random_flip'"):
        gtpipe.process(data, tmp_path / "flipped", [step("random_flip")], to="nerfstudio", backend="cpu")


def test_nerfstudio_never_joins_mirrored_sequences_with_others(tmp_path):
    def apart(row):
        return row | {"sequence": row["step"], "camera": row["camera"] | {"position": [1, 0, 0]}}

    data, flip = video(tmp_path / "data", count=8, change=apart), step("random_flip", same_for="sequence")
    out = gtpipe.process(data, tmp_path / "out", [flip], to="nerfstudio", backend="cpu").destination
    scenes = [read(each)["frames"] for each in out.rglob("*.json") if each.name != "export.json"]
    places = {frozenset(each["transform_matrix"][0][3] for each in frames) for frames in scenes}
    assert places == {frozenset([1]), frozenset([-1])}


def test_the_cameras_of_images_suit_opencv(sample, tmp_path):
    out = gtpipe.convert(sample, tmp_path / "out", to="images").destination
    for line, source in paired(out, sample):
        camera = read((out / line["file"].replace("images", "cameras", 1)).with_suffix(".json"))
        depth = np.asarray(Image.open(out / line["file"].replace("images", "depth", 1))) / 1000
        pixels = np.dstack(np.indices((camera["height"], camera["width"]), float)[::-1]).reshape(-1, 1, 2)
        rays = cv2.undistortPoints(pixels, np.array(camera["K"]), camera["distortion"]).reshape(*depth.shape, 2)
        pose, points = np.array(camera["camera_to_world"]), np.dstack([rays * depth[..., None], depth])
        assert_objects_lie_in_their_boxes(source, points @ pose[:3, :3].T + pose[:3, 3])


@pytest.mark.parametrize(
    ("projection", "distortion", "model", "names"),
    [("opencv", BROWN, "OPENCV", "k1 k2 p1 p2 k3"), ("opencv_fisheye", FISHEYE, "OPENCV_FISHEYE", "k1 k2 k3 k4")],
)
def test_a_lens_is_carried_or_refused(projection, distortion, model, names, tmp_path):
    pose = {"translation": [0, 0, 5], "size": [1, 1, 1], "rotation": [0, 0, 0, 1]}

    def change(row):
        return with_lens(projection, distortion)(row) | {"boxes3d": [each | pose for each in row["instances"]]}

    data = video(tmp_path / "data", 1, change)
    nerf, images, coco = (
        gtpipe.convert(data, tmp_path / to, to=to).destination for to in ("nerfstudio", "images", "coco")
    )
    [content], [camera] = map(read, nerf.glob("*/transforms.json")), map(read, images.glob("cameras/train/*.json"))
    assert (content["camera_model"], [content["frames"][0][name] for name in names.split()]) == (model, distortion)
    assert (camera["projection"], camera["distortion"]) == (projection, distortion)
    assert read(coco / "annotations/instances_train.json")["images"][0]["camera"]["distortion"] == distortion
    for to in "kitti", "bop", "solo":
        with pytest.raises(UsageError, match="lens distortion"):
            gtpipe.convert(data, tmp_path / to, to=to, on_error="skip")
        assert not (tmp_path / to).exists()


def test_nerfstudio_refuses_a_lens_that_it_cannot_express(tmp_path):
    rational = video(tmp_path / "rational", 1, with_lens("opencv", [*BROWN, 0.1, 0, 0]))
    with pytest.raises(UsageError, match="k4 to k6"):
        gtpipe.convert(rational, tmp_path / "out", to="nerfstudio")
    mixed = video(tmp_path / "mixed", 2, lambda row: with_lens("opencv_fisheye", FISHEYE)(row) if row["step"] else row)
    with pytest.raises(DataError, match="one camera model"):
        gtpipe.convert(mixed, tmp_path / "out", to="nerfstudio")
