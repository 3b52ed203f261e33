"""Pascal VOC's XML, lists and masks."""

from xml.etree import ElementTree

import numpy as np
import pytest
from photo_sets import HEIGHT, WIDTH, box_of, photo, voc_xml, write
from PIL import Image, ImageDraw

import gtpipe
from gtpipe.errors import DataError


def stated(file):
    fields = "name", "difficult", "truncated", "pose", *(f"bndbox/{side}" for side in ("xmin", "ymin", "xmax", "ymax"))
    return [[each.findtext(field) for field in fields] for each in ElementTree.parse(file).findall("object")]


def test_the_numbers_of_the_blood_cells(real_data, tmp_path):
    cells = gtpipe.open(root := real_data / "other/voc_bccd")
    assert (len(cells), len(cells.objects())) == (8, 135) and gtpipe.validate(root, workers=1).ok
    assert gtpipe.info(root)["splits"] == {"train": 3, "val": 3, "test": 2}
    boxes = np.array([box_of(each) for row in cells for each in row["boxes2d"]])
    assert [503, 336, 1, 1] in boxes.tolist()
    assert boxes[:, :2].min() == 0 and (boxes[:, :2] + boxes[:, 2:]).max(axis=0).tolist() == [640, 480]
    out = gtpipe.convert(root, tmp_path / "out", to="voc").destination
    assert sorted(map(stated, out.glob("Annotations/*"))) == sorted(map(stated, root.glob("Annotations/*")))


def test_the_chess_set_reads_though_its_names_are_untidy(real_data):
    with pytest.warns(gtpipe.GtpipeWarning, match="no XML file.*5c1.jpg"):
        rows = {row["file"]: row for row in gtpipe.open(real_data / "other/voc_chess")}
    assert len(rows) == 12 and rows["5c1.jpg"]["boxes2d"] is None and rows["0AF.jpg"]["boxes2d"]
    assert sum(len(row["boxes2d"] or ()) for row in rows.values()) == 180
    assert all(row["rgb"] is not None for row in rows.values())
    assert box_of(rows["c78.jpg"]["boxes2d"][0]) == [442, 92, 41, 67]


def test_a_folder_stands_for_the_one_dataset_in_it(tmp_path):
    def add(year):
        photo(tmp_path / year / "JPEGImages/a.jpg")
        write(tmp_path / year / "Annotations/a.xml", voc_xml([("cat", 21, 11, 30, 20)]))

    add("VOC2012"), write(tmp_path / "VOCcode/VOCinit.m", "")
    [row] = gtpipe.open(tmp_path)
    assert (row["run"], box_of(row["boxes2d"][0])) == ("VOC2012", [20, 10, 10, 10])
    add("VOC2007")
    with pytest.raises(gtpipe.errors.DataError, match=r"inside it: \S*VOC2007, \S*VOC2012$"):
        gtpipe.open(tmp_path)


def test_masks_parts_flags_and_lists(tmp_path):
    head = "<part><name>head</name><bndbox><xmin>2</xmin><ymin>2</ymin><xmax>3</xmax><ymax>3</ymax></bndbox></part>"
    objects = [("person", 1, 1, 10, 10, head, "<difficult>1</difficult><pose>Left</pose>"), ("cat", 21, 11, 30, 20)]
    root = tmp_path / "VOCdevkit/VOC2012"
    for stem in "abc":
        photo(root / f"JPEGImages/{stem}.jpg"), write(root / f"Annotations/{stem}.xml", voc_xml(objects))
    for name, stems in {"val": "b\r\n", "trainval": "a\nb\n", "cat_train": "c  1\n"}.items():
        write(root / f"ImageSets/Main/{name}.txt", stems)
    ids = np.zeros((HEIGHT, WIDTH), np.uint8)
    ids[:10, :10], ids[10:20, 20:30], ids[-1] = 1, 2, 255
    for folder, indices in {"Object": ids, "Class": np.select([ids == 1, ids == 2], [15, 8], ids.astype(int))}.items():
        mask = Image.fromarray(indices.astype(np.uint8))
        mask.putpalette(list(range(256))[::-1] * 3)
        mask.save(write(root / f"Segmentation{folder}/a.png", b""))
    dataset = gtpipe.open(root)
    rows = {row["split"]: row for row in dataset}
    assert {split: row["file"] for split, row in rows.items()} == {
        "train": "JPEGImages/a.jpg",
        "val": "JPEGImages/b.jpg",
        "unlisted": "JPEGImages/c.jpg",
    }
    masked = rows["train"]
    assert [(each["label_id"], box_of(each)) for each in masked["boxes2d"]] == [
        (15, [0, 0, 10, 10]),
        (8, [20, 10, 10, 10]),
    ]
    np.testing.assert_array_equal(masked["instance"].numpy(), ids.view(np.int8))
    assert masked["semantic"].numpy()[[0, 10, -1], [0, 20, 0]].tolist() == [15, 8, -1]
    assert rows["val"]["instance"] is None and rows["val"]["instances"] is None
    out = gtpipe.process(dataset, tmp_path / "out", [{"use": "flip"}], to="voc", backend="cpu").destination
    assert stated(min(out.glob("Annotations/*")))[0] == ["person", "1", "1", "Right", "51", "1", "60", "10"]
    np.testing.assert_array_equal(Image.open(min(out.glob("SegmentationObject/*"))), ids[:, ::-1])


@pytest.mark.parametrize(("corners", "box"), [((0, 5, 9, 9), [0, 5, 10, 5]), ((0, 5, WIDTH, 9), [0, 5, WIDTH, 4])])
def test_a_minimum_of_0_shows_that_pixels_count_from_0(tmp_path, corners, box):
    photo(tmp_path / "a.jpg"), write(tmp_path / "a.xml", voc_xml([("cat", *corners)]))
    assert box_of(gtpipe.open(tmp_path)[0]["boxes2d"][0]) == box


@pytest.mark.parametrize(
    "content",
    [
        ("\ufeff" + voc_xml([("\r\n  chât ", " 2.0", 3, 11, 12)])).encode(),
        voc_xml([("chât", 2, 3, 11, 12)], size=(0, 0)).encode("utf-16"),
        ("\n<?xml version='1.0' encoding='latin-1'?>" + voc_xml([("chât", 2, 3, 11, 12)])).encode("latin-1"),
    ],
)
def test_xml_as_people_save_it_reads_as_clean_xml(tmp_path, content):
    photo(tmp_path / "IMAGES/a.PNG"), write(tmp_path / "annotations/A.XML", content)
    [row] = gtpipe.open(tmp_path)
    assert row["rgb"].shape == (HEIGHT, WIDTH, 3)
    assert [(each["label"], box_of(each)) for each in row["boxes2d"]] == [("chât", [1, 2, 10, 10])]


def test_a_stale_filename_takes_no_other_files_image(tmp_path):
    photo(tmp_path / "a.jpg"), photo(tmp_path / "renamed.jpg")
    for stem, filename in {"a": "renamed.jpg", "b": "a.jpg", "c": "D:\\old\\renamed.jpg"}.items():
        write(tmp_path / f"{stem}.xml", voc_xml([(stem, 1, 1, 5, 5)], filename))
    found = {row["boxes2d"][0]["label"]: row["rgb"] and row["file"] for row in gtpipe.open(tmp_path)}
    assert found == {"a": "a.jpg", "b": None, "c": "renamed.jpg"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('<!DOCTYPE annotation [<!ENTITY a "cat">]>' + voc_xml([("&a;", 1, 1, 5, 5)]), "DOCTYPE"),
        (voc_xml([("cat", 1, 1, 5, 5)])[:-20], "not valid XML"),
        (voc_xml([("cat", 1, "1,5", 5, 5)]), "object 1: <bndbox/ymin> is '1,5'"),
    ],
)
def test_damaged_xml_is_named_or_skipped(tmp_path, content, cause):
    for stem, text in {"a": voc_xml([]), "b": content}.items():
        photo(tmp_path / f"{stem}.jpg"), write(tmp_path / f"{stem}.xml", text)
    with pytest.raises(DataError, match=f"b.xml: .*{cause}"):
        gtpipe.open(tmp_path)
    assert [(row["file"], row["boxes2d"]) for row in gtpipe.open(tmp_path, on_error="skip")] == [("a.jpg", [])]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("train", "val", "lists"),
    [
        ("images/train/a.png annotations/train/a.xml", "images/val/a.png annotations/val/a.xml", ""),
        ("images/a.png Annotations/train/a.xml", "images/b.png Annotations/val/b.xml", ""),
        ("images/a.png labels/a.xml", "images/b.png labels/b.xml", "a b"),
        ("JPEGImages/x/y/a.png Annotations/x/y/a.xml", "JPEGImages/z/a.png Annotations/z/a.xml", "x/y/a z/a"),
        ("JPEGImages/x/a.png Annotations/x/a.xml", "JPEGImages/z/b.png Annotations/z/b.xml", "a b"),
        ("a.png a.xml", "day2/a.png day2/a.xml", "a day2/a.png"),
    ],
)
def test_xml_files_in_other_folders(tmp_path, train, val, lists):
    expected = {}
    for at, (split, (image, xml)) in enumerate({"train": train.split(), "val": val.split()}.items()):
        photo(tmp_path / image), write(tmp_path / xml, voc_xml([(split, 1, 1, 5, 5)]))
        if lists:
            write(tmp_path / f"ImageSets/Main/{split}.txt", lists.split()[at])
        expected[image] = split, split
    write(tmp_path / "classes.txt", "train\nval"), write(tmp_path / "tools/settings.xml", "<settings/>")
    assert {row["file"]: (row["split"], row["boxes2d"][0]["label"]) for row in gtpipe.open(tmp_path)} == expected


def test_each_split_may_have_its_own_masks(tmp_path):
    for split, width in ("train", 5), ("val", 9):
        photo(tmp_path / split / "JPEGImages/a.jpg")
        write(tmp_path / split / "Annotations/a.xml", voc_xml([("cat", 1, 1, width, 1)]))
        mask = np.zeros((HEIGHT, WIDTH), np.uint8)
        mask[0, :width] = 1
        Image.fromarray(mask).save(write(tmp_path / split / "SegmentationObject/a.png", b""))
    assert [row["instance"].numpy().sum() for row in gtpipe.open(tmp_path)] == [5, 9]


@pytest.mark.parametrize("first", [0, 1])
def test_a_polygon_counts_its_pixels_as_its_box_does(tmp_path, first):
    vertices = [(0, 4), (20, 4), (20, 24)]
    tags = (f"<x{at}>{x + first}</x{at}><y{at}>{y + first}</y{at}>" for at, (x, y) in enumerate(vertices, 1))
    objects = [("cat", *(first + each for each in (0, 4, 20, 24)), "<polygon>", *tags, "</polygon>")]
    photo(tmp_path / "a.jpg"), write(tmp_path / "a.xml", voc_xml(objects))
    ImageDraw.Draw(expected := Image.new("L", (WIDTH, HEIGHT))).polygon(vertices, 1)
    [row] = gtpipe.open(tmp_path)
    np.testing.assert_array_equal(row["instance"].numpy(), expected)
    assert box_of(row["boxes2d"][0]) == [0, 4, 21, 21] and row["instances"][0]["label"] == "cat"
