"""Ultralytics' own checker and loader on each YOLO export."""

import os
import shutil

import numpy as np
import pytest
from photo_sets import box_of, by_gtpipe, photo, write
from scenes import ODD_LABELS, capture, paired, sources, stripes, summary, written

import gtpipe

TASKS = {"yolo": "detect", "yolo-seg": "segment", "yolo-pose": "pose", "yolo-obb": "obb"}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """Offline: Ultralytics would otherwise look up hosts, install packages and fetch fonts."""
    config = tmp_path_factory.mktemp("config")
    (config / "Ultralytics").mkdir()
    for font in ("Arial.ttf", "Arial.Unicode.ttf"):
        (config / "Ultralytics" / font).touch()
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=str(config))
    from ultralytics.data.dataset import YOLODataset
    from ultralytics.data.utils import check_det_dataset

    def load(export):
        settings = check_det_dataset(str(export / "data.yaml"), autodownload=False)
        task, folders = TASKS[summary(export)["format"]], {settings["train"], settings["val"]}
        parts = [YOLODataset(img_path=folder, data=settings, task=task, augment=False) for folder in folders]
        # Its checker drops an image with a bad row, and merges equal rows.
        found = {each["im_file"]: each for part in parts for each in part.labels}
        assert {path: len(each["cls"]) for path, each in found.items()} == {
            str(export / line["file"]): len(line["instance_ids"]) for line in sources(export)
        }
        assert all(part[0]["img"].shape[0] == 3 for part in parts)
        return settings, found

    return load


@pytest.mark.parametrize("to", TASKS)
@pytest.mark.parametrize("steps", [None, [{"use": "random_affine", "angle": 30, "scale": [0.5, 2], "shift": 0.2}]])
def test_every_image_and_object_is_accepted(to, steps, load, sample, tmp_path):
    load(gtpipe.process(sample, tmp_path / "out", steps, to=to, split="train=0.5,val=0.5", backend="cpu").destination)
    gtpipe.convert(sample, tmp_path / "out", to=to, overwrite=True)


@pytest.mark.parametrize(
    ("name", "to"), [*(("solo-groceries", to) for to in TASKS if to != "yolo-pose"), ("legacy-people", "yolo-pose")]
)
def test_unitys_runs_are_accepted(name, to, load, real_data, tmp_path):
    load(gtpipe.convert(real_data / name, tmp_path / "out", to=to).destination)


def test_its_masks_are_those_of_groceries(load, real_data, tmp_path):
    out = gtpipe.convert(run := real_data / "solo-groceries", tmp_path / "out", to="yolo-seg").destination
    found, overlaps = load(out)[1], []
    from ultralytics.data.utils import polygon2mask

    for line, source in paired(out, run):
        for points, id_ in zip(found[str(out / line["file"])]["segments"], line["instance_ids"], strict=True):
            pixels = source["instance"].numpy() == id_
            drawn = polygon2mask(pixels.shape, [(points * pixels.shape[::-1]).ravel()]) > 0
            assert drawn[pixels].all()
            overlaps.append(pixels.sum() / drawn.sum())
    assert np.median(overlaps) == 1 and np.mean(overlaps) > 0.95


def test_odd_names_and_an_empty_frame(load, tmp_path):
    data = written(tmp_path / "data", [stripes(ODD_LABELS), capture(np.zeros((24, 32), int), {}, {})], ODD_LABELS)
    settings, _ = load(gtpipe.convert(data, tmp_path / "out", to="yolo").destination)
    assert settings["names"] == dict(enumerate(ODD_LABELS.values()))


def labels_in(settings, task):
    """What Ultralytics reads of each image that a data.yaml names, by the file's name."""
    from ultralytics.data.dataset import YOLODataset
    from ultralytics.data.utils import check_det_dataset

    data = check_det_dataset(str(settings), autodownload=False)
    folders = {data[split] for split in ("train", "val", "test") if data.get(split)}
    parts = (YOLODataset(img_path=folder, data=data, task=task, augment=False) for folder in folders)
    return data["names"], {os.path.basename(each["im_file"]): each for part in parts for each in part.labels}  # noqa: PTH119


def assert_reads_alike(settings, task):
    names, found = labels_in(settings, task)
    rows = {row["file"].rpartition("/")[2]: row for row in gtpipe.open(settings)}
    assert rows.keys() == found.keys()
    for name, row in rows.items():
        theirs, (height, width) = found[name], row["rgb"].shape[:2]
        assert tuple(theirs["shape"]) == (height, width)
        assert [names[int(each)] for each in theirs["cls"][:, 0]] == [each["label"] for each in row["boxes2d"]]
        centres, sizes = np.hsplit(theirs["bboxes"] * [width, height, width, height], 2)
        # Ultralytics boxes an outline through pixel centres, where gtpipe boxes its whole pixels.
        for size, points in zip(sizes, theirs["segments"], strict=False):
            size += np.allclose(points * (width, height) % 1, 0.5, atol=1e-3)
        boxes = np.reshape(list(map(box_of, row["boxes2d"])), (-1, 4))
        np.testing.assert_allclose(boxes, np.hstack([centres - sizes / 2, sizes]), atol=0.01)
        if task == "pose":
            points = {
                each["instance_id"]: [[p["x"], p["y"], p["state"]] for p in each["points"]] for each in row["keypoints"]
            }
            for box, own in zip(row["boxes2d"], theirs["keypoints"] * [width, height, 1], strict=True):
                np.testing.assert_allclose(points.get(box["instance_id"], 0 * own), own, atol=0.01)
        if task == "segment":
            from ultralytics.data.utils import polygon2mask

            masks = dict(
                zip(sorted(ids := [each["instance_id"] for each in row["boxes2d"]]), by_gtpipe(row), strict=True)
            )
            for (_, _, _, mask), points in zip(map(masks.get, ids), theirs["segments"], strict=True):
                drawn = polygon2mask((height, width), [(points * (width, height)).ravel()]) > 0
                assert drawn[mask].all() and mask.sum() > 0.9 * drawn.sum()


@pytest.mark.parametrize("to", TASKS)
def test_gtpipe_reads_the_same_objects_from_each_task(to, load, sample, tmp_path):
    out = gtpipe.convert(sample, tmp_path / "out", to=to, split="train=0.5,val=0.5").destination
    assert_reads_alike(out / "data.yaml", TASKS[to])


@pytest.mark.parametrize("are_boxes", [True, False])
def test_gtpipe_reads_the_same_objects_from_the_sharks(are_boxes, load, real_data, tmp_path):
    """Ultralytics cannot follow the sample's paths, and refuses files that mix boxes and polygons."""
    root = shutil.copytree(real_data / "other/yolo_sharks", tmp_path / "sharks", copy_function=shutil.copyfile)
    for file in root.glob("*/labels/*.txt"):
        write(file, "\n".join(line for line in file.read_text().splitlines() if (len(line.split()) == 5) == are_boxes))
    paths = "train: train/images\nval: valid/images\ntest: test/images\n"
    assert_reads_alike(write(root / "data.yaml", paths + "names: [fish, primary, shark]"), "detect")


def test_both_turn_a_photo_as_its_exif_says(load, tmp_path):
    photo(tmp_path / "source/images/a.jpg", orientation=6)
    write(tmp_path / "source/labels/a.txt", "0 0.9 0.125 0.2 0.25")
    settings = write(tmp_path / "source/data.yaml", "train: images\nval: images\nnames: [white]")
    assert_reads_alike(settings, "detect")
