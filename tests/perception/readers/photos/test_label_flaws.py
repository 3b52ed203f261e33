"""Label files that are misnamed or have no image, and boxes whose corners are swapped."""

import pytest
from photo_sets import box_of, coco, photo, voc_xml, write

import gtpipe

pytestmark = pytest.mark.filterwarnings("ignore::gtpipe.GtpipeWarning")

LINE, XML = "0 0.5 0.5 0.5 0.25", voc_xml([("cat", 16, 16, 45, 25)])
BOX = [15, 15, 30, 10]


def boxes(source):
    return [list(map(box_of, row["boxes2d"])) for row in gtpipe.open(source)]


def reported(source):
    return [each.message for each in gtpipe.validate(source).findings if each.check == "source"]


@pytest.mark.parametrize("name", ["a.jpg.txt", "A.JPG.TXT", "a.txt.txt"])
@pytest.mark.parametrize(("images", "labels"), [("images", "labels"), ("images/train", "labels/train")])
def test_a_yolo_file_with_a_second_suffix_is_read(name, images, labels, tmp_path):
    photo(tmp_path / images / "a.jpg")
    write(tmp_path / labels / name, LINE)
    write(tmp_path / "classes.txt", "cat")
    assert boxes(tmp_path) == [[BOX]] and not reported(tmp_path)


@pytest.mark.parametrize(
    ("image", "label", "stray"),
    [
        ("images/a.jpg", "labels/a.txt", "labels/b.txt"),
        ("images/a.jpg", "labels/a.txt", "labels/a.jpg.txt"),
        ("images/a.jpg", "labels/a.txt", "labels/more/b.txt"),
        ("images/train/a.jpg", "labels/train/a.txt", "labels/val/b.txt"),
        ("a.jpg", "a.jpg.txt", "b.txt"),
        ("JPEGImages/a.jpg", "Annotations/a.xml", "Annotations/a.jpg.xml"),
        ("JPEGImages/a.jpg", "Annotations/a.xml", "Annotations/val/a.xml"),
        ("JPEGImages/a.jpg", "Annotations/a.xml", "SegmentationObject/b.png"),
    ],
)
def test_a_label_file_that_is_not_read_is_reported(image, label, stray, tmp_path):
    photo(tmp_path / image)
    write(tmp_path / label, XML if label.endswith(".xml") else LINE)
    write(tmp_path / stray, voc_xml([]) if label.endswith(".xml") else "")
    write(tmp_path / "classes.txt", "cat")
    (message,) = reported(tmp_path)
    assert message.endswith(f": {stray}.") and boxes(tmp_path) == [[BOX]]


def test_a_voc_file_with_its_images_suffix_keeps_its_split(tmp_path):
    photo(tmp_path / "JPEGImages/a.jpg")
    write(tmp_path / "Annotations/a.jpg.xml", XML)
    write(tmp_path / "ImageSets/Main/val.txt", "a")
    assert gtpipe.open(tmp_path)[0]["split"] == "val" and boxes(tmp_path) == [[BOX]]


def test_swapped_corners_are_put_in_order(tmp_path):
    for image in "voc/a.jpg", "yolo/a.jpg":
        photo(tmp_path / image)
    write(tmp_path / "voc/a.xml", voc_xml([("cat", 45, 25, 16, 16), ("cat", 16, 25, 45, 16)]))
    write(tmp_path / "yolo/a.txt", "0 0.5 0.5 -0.5 -0.25\n0 0.5 0.5 0.5 -0.25")
    write(tmp_path / "yolo/classes.txt", "cat")
    coco(tmp_path / "coco", [[{"bbox": [45, 25, -30, -10]}, {"bbox": [15, 25, 30, -10]}]])
    for source in tmp_path.iterdir():
        (message,) = reported(source)
        assert boxes(source) == [[BOX, BOX]] and "corners swapped" in message and "1 more" in message


@pytest.mark.parametrize(
    ("folder", "suffix", "label", "own"),
    [("labels", "txt", LINE, "data.yaml"), ("Annotations", "xml", XML, "Annotations")],
    ids=["yolo", "voc"],
)
def test_a_part_that_was_converted_to_coco_does_not_stand_for_the_whole(folder, suffix, label, own, tmp_path):
    photo(tmp_path / "images/a.jpg")
    file = coco(tmp_path, [[]], names=["images/a.jpg"], file="instances_val.json")
    write(tmp_path / "data.yaml", "train: images\nnames: [cat]")
    write(tmp_path / folder / f"a.{suffix}", label)
    for stray in f"requirements.{suffix}", f"runs/predict/labels/a.{suffix}":
        write(tmp_path / stray, "")
    assert len(gtpipe.open(tmp_path)) == 1
    photo(tmp_path / "images/b.jpg"), write(tmp_path / folder / f"b.{suffix}", label)
    with pytest.raises(gtpipe.DataError, match=r"has 2 images with labels of .* only 1.*instances_val"):
        gtpipe.open(tmp_path)
    assert boxes(tmp_path / own) == [[BOX]] * 2 and boxes(file) == [[]]


@pytest.mark.parametrize(
    ("images", "labels", "other"),
    [
        ("", "", "b.xml"),
        ("", "", "b.json"),
        ("images", "labels", "labels/b.xml"),
        ("images", "labels", "Annotations/b.xml"),
    ],
)
def test_an_image_that_only_another_format_labels_is_not_background_in_yolo(images, labels, other, tmp_path):
    for name in "abc":
        photo(tmp_path / images / f"{name}.jpg")
    write(tmp_path / labels / "a.txt", LINE), write(tmp_path / "classes.txt", "cat")
    write(tmp_path / other, XML if other.endswith(".xml") else "[]")
    counts = {row["file"][-5]: row["boxes2d"] and len(row["boxes2d"]) for row in gtpipe.open(tmp_path)}
    assert counts == {"a": 1, "b": None, "c": []}
