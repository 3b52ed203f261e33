"""YOLO's text files."""

import numpy as np
import pytest
from law_sources import solo
from photo_sets import box_of, by_gtpipe, photo, write

import gtpipe
from gtpipe.errors import DataError, GtpipeError

SETTINGS = "train: images/train\nval: images/val\nnames: [cat, no]\n"
BOX = "1 0.5 0.5 0.5 0.25\n"


def yolo(root, labels=BOX, settings=SETTINGS):
    for split in ("train", "val"):
        photo(root / f"images/{split}/{split}_1.jpg")
        write(root / f"labels/{split}/{split}_1.txt", labels)
    return write(root / "data.yaml", settings)


def objects_in(source):
    return [(row["split"], each["label"], box_of(each)) for row in gtpipe.open(source) for each in row["boxes2d"]]


EXPECTED = [("train", "no", [15, 15, 30, 10]), ("val", "no", [15, 15, 30, 10])]


def test_the_sharks_are_those_of_coco(real_data):
    ours, theirs = (gtpipe.open(real_data / "other" / name) for name in ("yolo_sharks/data.yaml", "coco_sharks"))
    assert ours.labels("boxes2d") == theirs.labels("boxes2d") and len(ours.objects()) == 60
    boxes, mixed = [], 0
    for row, other in zip(ours, theirs, strict=True):
        assert (row["split"], row["sequence"]) == (other["split"], other["sequence"])
        assert [each["label"] for each in row["boxes2d"]] == [each["label"] for each in other["boxes2d"]]
        scaled = np.array(list(map(box_of, row["boxes2d"]))) * 256 / row["rgb"].shape[0]
        np.testing.assert_allclose(scaled, list(map(box_of, other["boxes2d"])), atol=1.5)
        boxes += scaled.round(1).tolist()
        mixed += 0 < len(row["instances"] or ()) < len(row["boxes2d"])
    assert [0, 25.9, 194, 141] in boxes and mixed == 5
    assert gtpipe.validate(ours, workers=1).ok


@pytest.mark.parametrize("to", ["yolo", "yolo-seg", "yolo-pose", "yolo-obb", "coco", "voc"])
def test_an_export_opens_with_its_keys_splits_classes_and_objects(tmp_path, to):
    source = gtpipe.open(
        gtpipe.convert(solo(tmp_path / "run", sequences=2), tmp_path / "data", split="train=0.5,dev=0.5").destination
    )
    back = gtpipe.open(gtpipe.convert(source, tmp_path / "out", to=to).destination)
    assert list(back.labels("boxes2d").values()) == list(source.labels("boxes2d").values())
    keys = ["run", "sequence", "step", "sensor", "split"]
    assert back.table().select(keys) == source.table().select(keys)
    for row, original in zip(back, source, strict=True):
        np.testing.assert_array_equal(row["rgb"].numpy(), original["rgb"].numpy())
        for (name, box, _, mask), expected in zip(by_gtpipe(row), by_gtpipe(original), strict=True):
            assert name == expected[0]
            np.testing.assert_allclose(box, expected[1])  # also of a rotated box, since the objects are rectangles
            if mask is not None:
                np.testing.assert_array_equal(mask, expected[3])
        if "keypoints" in row:
            points = [{each["instance_id"]: each["points"] for each in own["keypoints"]} for own in (row, original)]
            for id_, own in points[0].items():
                found, stated = ([(p["x"], p["y"], p["state"]) for p in each] for each in (own, points[1][id_]))
                np.testing.assert_allclose(found, stated, atol=0.01)
    assert ("keypoints" in back.columns, "instance" in back.columns) == (
        to in ("yolo-pose", "coco"),
        to not in ("yolo", "yolo-pose"),
    )


def test_a_polygon_has_the_pixels_whose_centres_it_holds(tmp_path):
    corners = np.array([(30, 5), (50, 20), (30.25, 38), (-4, 21)])
    row = gtpipe.open(yolo(tmp_path, "0 " + " ".join(map(str, (corners / (60, 40)).ravel()))))[0]
    y, x = np.indices((40, 60)) + 0.5
    sides = zip(corners, np.roll(corners, -1, axis=0), strict=True)
    inside = np.all([(bx - ax) * (y - ay) >= (by - ay) * (x - ax) for (ax, ay), (bx, by) in sides], axis=0)
    np.testing.assert_array_equal(row["instance"].numpy(), inside)
    np.testing.assert_allclose(box_of(row["boxes2d"][0]), [-4, 5, 54, 33])


def test_joints_swap_as_flip_idx_says_and_else_a_flip_stops(tmp_path):
    labels, flip = BOX.strip() + " 0.25 0.5 0.5 0.25 0 0", [{"use": "flip"}]
    settings = yolo(tmp_path, labels, SETTINGS + "kpt_shape: [3, 2]\nflip_idx: [1, 0, 2]\n")
    row = gtpipe.open(gtpipe.process(settings, tmp_path.with_name("flipped"), flip, backend="cpu").destination)[0]
    assert [(each["x"], each["y"], each["state"]) for each in row["keypoints"][0]["points"]] == [
        (30, 10, 2),
        (45, 20, 2),
        (0, 0, 0),
    ]
    with pytest.raises(GtpipeError, match="left and right"):
        gtpipe.process(
            yolo(tmp_path, labels, SETTINGS + "kpt_shape: [3, 2]"), tmp_path.with_name("no"), flip, backend="cpu"
        )


@pytest.mark.parametrize(
    "settings",
    [
        "\ufeffnames:\r\n  0: cat\r\n  1: no\r\ntrain: .\\Images\\Train\r\nval: ./images/val/\r\ntest:\r\n",
        "path: D:\\data\\pets\ntrain: images/train\nval: [images/val]\nnames: [cat, no]",
        "train: /home/me/pets/images/train\nval: ../images/val\nnames: [cat, no]",
        "train: /content/gone\nval: /content/gone_too\nnames: [cat, no]",
        "train: train.txt\nval: images/val\nnames: [cat, no]",
        "train: images/train\nval: images\nnames: [cat, no]",
        "names: [cat, no]",
        "Train: train.txt\nValidation: images/val\nnames: [cat, no]",
        "train: images/train\rval: images/val\rnames: [cat, ' no ']\r",
    ],
)
def test_settings_as_people_save_them_read_as_clean_ones(tmp_path, settings):
    write(tmp_path / "train.txt", "C:\\old\\images\\train\\train_1.jpg\r\n\r\n")
    file = yolo(tmp_path, "\ufeff 1.0\t0.5  0.5 5e-1 .25 \r\n\r\n", settings)
    assert objects_in(file) == objects_in(tmp_path) == EXPECTED


def test_settings_may_lie_apart_from_the_images(tmp_path):
    yolo(tmp_path / "datasets/pets").unlink()
    assert objects_in(write(tmp_path / "project/pets.yml", "path: ../datasets/pets\n" + SETTINGS)) == EXPECTED


def test_darknet_has_its_labels_beside_the_images(tmp_path):
    photo(tmp_path / "A.JPG"), write(tmp_path / "a.txt", BOX), write(tmp_path / "obj.names", "cat\r\nno\r\n")
    [row] = gtpipe.open(tmp_path)
    assert [(each["label"], box_of(each)) for each in row["boxes2d"]] == [EXPECTED[0][1:]]


NAMES = "cat\nno\n"
LAYOUTS = {
    "Darknet": (
        ["obj/a.jpg obj/a.txt", "obj/b.jpg obj/b.txt"],
        {"obj.names": NAMES, "train.txt": "data/obj/a.jpg\n", "valid.txt": "C:\\darknet\\data\\obj\\b.jpg\r\n"},
    ),
    "Roboflow's Darknet": (
        ["train/a.jpg train/a.txt", "valid/b.jpg valid/b.txt"],
        {"train/_darknet.labels": NAMES, "valid/_darknet.labels": NAMES, "README.roboflow.txt": "Pets"},
    ),
    "LabelImg": (
        ["images/train/a.jpg labels/train/a.txt", "images/val/b.jpg labels/val/b.txt"],
        {"labels/train/classes.txt": NAMES, "labels/val/classes.txt": NAMES + "dog"},
    ),
    "Label Studio": (
        ["images/train/a.jpg labels/train/a.txt", "images/val/b.jpg labels/val/b.txt"],
        {"classes.txt": NAMES, "notes.json": '{"categories": [{"id": 0, "name": "cat"}, {"id": 1, "name": "no"}]}'},
    ),
    "CVAT's subsets": (
        ["images/one/a.jpg labels/one/a.txt", "images/two/b.jpg labels/two/b.txt"],
        {"data.yaml": "Train: images/one\nValidation: images/two\nnames: [cat, no]"},
    ),
    "batches": (
        ["may/images/a.jpg may/labels/a.txt", "june/images/b.jpg june/labels/b.txt"],
        {"data.yaml": "train: [may/images]\nval: june/images\nnames: [cat, no]"},
    ),
    "two layouts": (["train/images/a.jpg train/labels/a.txt", "val/b.jpg val/b.txt"], {"classes.txt": NAMES}),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("pairs", "others"), LAYOUTS.values(), ids=LAYOUTS)
def test_the_layouts_of_other_tools(tmp_path, pairs, others):
    for image, labels in map(str.split, pairs):
        photo(tmp_path / image), write(tmp_path / labels, BOX)
    for name, text in others.items():
        write(tmp_path / name, text)
    assert objects_in(tmp_path) == EXPECTED


def test_lists_of_classes_that_disagree_are_an_error(tmp_path):
    yolo(tmp_path).unlink()
    write(tmp_path / "labels/train/classes.txt", NAMES), write(tmp_path / "labels/val/classes.txt", "no\ncat")
    with pytest.raises(DataError, match="number the classes differently"):
        gtpipe.open(tmp_path)


def test_the_images_of_one_split_are_not_silently_unlabelled(tmp_path):
    with pytest.warns(gtpipe.GtpipeWarning, match="give the folder above images: labels"):
        gtpipe.open(yolo(tmp_path).with_name("images") / "val")


def test_a_missing_label_file_is_no_objects_but_a_missing_folder_is_unknown(tmp_path):
    yolo(tmp_path), photo(tmp_path / "images/train/train_2.jpg"), photo(tmp_path / "images/train/train_3.jpg")
    write(tmp_path / "labels/train/train_3.txt", "")
    (tmp_path / "labels/val/val_1.txt").rename(tmp_path / "labels/train/renamed.txt")
    with pytest.warns(gtpipe.GtpipeWarning) as caught:
        assert [row["boxes2d"] and len(row["boxes2d"]) for row in gtpipe.open(tmp_path)] == [1, [], [], None]
    assert ["renamed.txt" in str(caught[0].message), "unknown: val" in str(caught[1].message)] == [True, True]


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ("1 0,5 0,5 0,5 0,25", "line 1 is not numbers"),
        (BOX + "2 0.5 0.5 0.1 0.1", "line 2 has the class 2"),
        ("1 0.5 0.5 0.1 0.1 0.9", "line 1 has 5 numbers"),
        ("1 0.5 0.5 0.5 0.5 0.4 0.4 2 0.6 0.6 1", "line 1 has the states of keypoints"),
        ("1 30 20 10 10", "no fraction"),
        ("1 nan 0.5 0.1 0.1", "no fraction"),
    ],
)
def test_a_damaged_label_file_is_named_or_skipped(tmp_path, labels, cause):
    yolo(tmp_path), write(tmp_path / "labels/val/val_1.txt", labels)
    with pytest.raises(DataError, match=f"val_1.txt: .*{cause}"):
        gtpipe.open(tmp_path)
    assert objects_in(gtpipe.open(tmp_path, on_error="skip")) == EXPECTED[:1]


def test_yaml_builds_no_objects(tmp_path):
    settings = SETTINGS + f"download: !!python/object/apply:os.mkdir ['{(tmp_path / 'made').as_posix()}']"
    assert objects_in(yolo(tmp_path, settings=settings)) == EXPECTED and not (tmp_path / "made").exists()
    with pytest.raises(DataError, match=r"data\.yaml: it is not valid YAML"):
        gtpipe.open(yolo(tmp_path, settings="names: [cat"))
