"""Folders of photos, their JPEG files and their EXIF."""

import json

import numpy as np
import pytest
from photo_sets import HEIGHT, WIDTH, box_of, coco, photo, voc_xml, write
from PIL import Image, ImageOps
from small_runs import write_solo

import gtpipe
from gtpipe.errors import DataError

cv2 = pytest.importorskip("cv2")


def test_photos_of_many_sizes_and_formats_with_their_splits(tmp_path):
    names = ["train/cat/1.jpg", "train/dog/1.PNG", "valid/cat/2.webp", "valid/3.bmp"]
    files = {name: photo(tmp_path / "photos" / name, (20 + at, 30)) for at, name in enumerate(names)}
    write(tmp_path / "photos/README.txt", "Pets"), write(tmp_path / "photos/._1.jpg", "litter")
    rows = {row["file"]: row for row in gtpipe.open(gtpipe.convert(tmp_path / "photos", tmp_path / "data").destination)}
    expected = [("train", "cat"), ("train", "dog"), ("val", "cat"), ("val", None)]
    assert [(rows[name]["split"], rows[name]["folder"]) for name in names] == expected
    for name, file in files.items():
        np.testing.assert_array_equal(rows[name]["rgb"].numpy(), Image.open(file))
    steps = [{"use": "resize", "width": 16, "height": 16}]
    [batch] = gtpipe.batches(tmp_path / "photos", steps, 4, split="all", backend="cpu")
    assert batch["rgb"].shape == (4, 16, 16, 3)


def test_a_photo_keeps_its_key_and_its_split_when_others_are_added(tmp_path):
    def splits(name):
        rows = gtpipe.open(gtpipe.convert(tmp_path / "photos", tmp_path / name, split="train=0.5,val=0.5").destination)
        return {row["file"]: (row["sequence"], row["split"]) for row in rows}

    for number in range(8, 18):
        photo(tmp_path / f"photos/IMG_{number}.jpg", (8, 16))
    before = splits("before")
    photo(tmp_path / "photos/IMG_1.jpg"), photo(tmp_path / "photos/IMG_9_jpg.rf.0a1b.jpg")
    after = splits("after")
    assert list(before) == [f"IMG_{number}.jpg" for number in range(8, 18)]
    assert after.items() >= before.items() and after["IMG_9_jpg.rf.0a1b.jpg"] == before["IMG_9.jpg"]


@pytest.mark.parametrize(
    "other",
    ["export.json", "a.txt", "a.xml", "labels.csv", "depth.exr", "masks/a.png", "a_mask.png", "sequence.0/b.png"],
)
def test_a_folder_that_may_have_labels_is_not_taken_for_photos(tmp_path, other):
    photo(tmp_path / "a.jpg")
    photo(tmp_path / other) if other.endswith(".png") else write(tmp_path / other, "")
    with pytest.raises(DataError, match=f"also {other}, which may be labels"):
        gtpipe.open(tmp_path)
    assert "a.jpg" in gtpipe.open(tmp_path, images=tmp_path).table()["file"].to_pylist()


def test_a_folder_of_runs_stands_for_them_whatever_else_it_holds(tmp_path):
    write_solo(tmp_path / "train/run", ["boxes"], sequences=1)
    coco(tmp_path, [[]]), coco(tmp_path / "converted", [[]]), write(tmp_path / "data.yaml", "names: [cat]")
    assert gtpipe.info(tmp_path)["runs"] == ["run"]


def test_a_cut_off_coco_file_is_an_error(tmp_path):
    file = coco(tmp_path, [[]])
    write(file, file.read_text()[:-30])
    with pytest.raises(DataError, match=r"instances\.json: the JSON is cut off"):
        gtpipe.open(tmp_path)


@pytest.mark.parametrize("layout", ["packed", "compact"])
def test_a_jpeg_keeps_its_bytes_in_a_dataset_and_in_exports(tmp_path, layout):
    file = coco(tmp_path / "source", [[{"bbox": [1, 1, 5, 5]}]] * 2)
    Image.open(file.with_name("1.jpg")).convert("L").save(file.with_name("1.jpg"))
    originals = [each.read_bytes() for each in sorted(file.parent.glob("*.jpg"))]
    first = gtpipe.convert(file, tmp_path / "first", layout=layout).destination
    steps = [{"use": "remap_labels", "rename": {"cat": "pet"}}]
    second = gtpipe.process(first, tmp_path / "second", steps, backend="cpu").destination
    stored = b"".join(each.read_bytes() for each in second.rglob("*.arrow"))
    assert all(each in stored for each in originals)
    for to in ("coco", "yolo", "voc"):
        out = gtpipe.convert(second, tmp_path / to, to=to).destination
        assert sorted(each.read_bytes() for each in out.rglob("*.jpg")) == sorted(originals)
    [batch] = gtpipe.batches(second, [{"use": "flip"}], 2, shuffle=False, backend="cpu")
    np.testing.assert_array_equal(batch["rgb"].numpy()[0, :, ::-1], Image.open(file.with_name("0.jpg")))


def test_a_unity_runs_jpeg_keeps_its_bytes_too(tmp_path):
    def as_jpeg(frame):
        old, frame.captures[0]["filename"] = frame.captures[0]["filename"], "camera.jpg"
        Image.open(frame.folder / old).convert("RGB").save(frame.folder / "camera.jpg")

    run = write_solo(tmp_path / "run", ["boxes"], sequences=1, edit=as_jpeg)
    out = gtpipe.convert(gtpipe.convert(run, tmp_path / "data").destination, tmp_path / "out", to="coco").destination
    assert [each.read_bytes() for each in out.rglob("*.jpg")] == [(run / "sequence.0/camera.jpg").read_bytes()]


def test_a_cut_off_jpeg_is_not_stored(tmp_path):
    photo(tmp_path / "photos/a.jpg"), (cut := photo(tmp_path / "photos/b.jpg"))
    write(cut, cut.read_bytes()[:-100])
    result = gtpipe.convert(tmp_path / "photos", tmp_path / "data", on_error="skip")
    assert result.written == 1 and "cut off" in result.skipped[0].reason


def white_box(pixels):
    y, x = np.nonzero(np.asarray(pixels)[..., 1] > 160)
    return [int(each) for each in (x.min(), y.min(), np.ptp(x) + 1, np.ptp(y) + 1)]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("is_drawn_upright", [True, False])
def test_labels_and_pixels_agree_whatever_the_exif_says(tmp_path, orientation, is_drawn_upright):
    file = photo(tmp_path / "source/a.jpg", orientation=orientation)
    seen = ImageOps.exif_transpose(Image.open(file)) if is_drawn_upright or orientation < 5 else Image.open(file)
    x, y, width, height = box = white_box(seen)
    write(file.with_suffix(".xml"), voc_xml([("white", x + 1, y + 1, x + width, y + height)], size=seen.size[::-1]))
    data = gtpipe.convert(file.parent, tmp_path / "data").destination
    for source in (file.parent, data):
        [row] = gtpipe.open(source)
        np.testing.assert_array_equal(row["rgb"].numpy(), seen)
        assert box_of(row["boxes2d"][0]) == box
    # Ultralytics reads with OpenCV, which applies EXIF. Of COCO's trainers, some do and some do not.
    for to, readers in {"yolo": [cv2.imread], "coco": [cv2.imread, Image.open]}.items():
        [image] = gtpipe.convert(data, tmp_path / to, to=to).destination.glob("images/train/*")
        assert [white_box(read(image)) for read in readers] == [box] * len(readers)
        np.testing.assert_allclose(box_of(gtpipe.open(tmp_path / to)[0]["boxes2d"][0]), box, atol=0.001)
        if orientation == 1 or (to == "yolo" and is_drawn_upright and orientation in (3, 6, 8)):
            assert image.read_bytes() == file.read_bytes()


def test_every_command_takes_labelled_photos_of_two_sizes(tmp_path):
    file = coco(tmp_path / "source", [[{"bbox": [1, 1, 5, 5]}], [{"bbox": [2, 2, 9, 9], "iscrowd": 1}]])
    document = json.loads(file.read_text())
    document["images"][1] |= {"width": HEIGHT, "height": WIDTH}
    write(file, json.dumps(document)), photo(file.with_name("1.jpg"), (WIDTH, HEIGHT))
    assert gtpipe.info(file)["columns"]["rgb"]["shape"] == [None, None, 3]
    assert gtpipe.validate(file, workers=1).ok
    assert Image.open(gtpipe.preview(file, tmp_path / "preview.png", row=1)).format == "PNG"
    assert "cat" in gtpipe.report(file, tmp_path / "report.html", workers=1).read_text("utf-8")


@pytest.mark.parametrize(
    ("to", "folder"), [("coco", "out"), ("yolo", "out"), ("coco", "test"), ("yolo", "test"), ("voc", "test")]
)
@pytest.mark.parametrize("labels", ["a.txt", "a.xml"])
def test_an_export_inside_its_source_is_no_part_of_it(tmp_path, to, folder, labels):
    photo(tmp_path / "a.jpg"), write(tmp_path / "classes.txt", "cat")
    write(tmp_path / labels, "0 0.5 0.5 0.5 0.25" if labels == "a.txt" else voc_xml([("cat", 16, 16, 45, 25)]))
    gtpipe.process(tmp_path, tmp_path / folder, [{"use": "flip"}], to=to, backend="cpu")
    [row] = gtpipe.open(tmp_path)
    assert (row["file"], box_of(row["boxes2d"][0])) == ("a.jpg", [15, 15, 30, 10])


@pytest.mark.parametrize("to", ["coco", "yolo", "voc"])
@pytest.mark.parametrize("other", ["night", "valid"])
def test_an_export_reads_back_with_a_split_that_trainers_do_not_know(tmp_path, to, other):
    source = coco(tmp_path / "source", [[{"bbox": [at, 1, 5, 5]}] for at in range(4)])
    gtpipe.convert(source, tmp_path / "out", to=to, split=f"train=0.5,val=0.25,{other}=0.25")
    back = gtpipe.open(tmp_path / "out")
    assert sorted(row["split"] for row in back) == sorted([other, "train", "train", "val"])
    assert [row["boxes2d"][0]["x"] for row in back] == [0, 1, 2, 3]


def test_a_photo_that_was_moved_in_an_export_is_in_its_new_split(tmp_path):
    source = coco(tmp_path / "source", [[{"bbox": [at, 1, 5, 5]}] for at in range(4)])
    out = gtpipe.convert(source, tmp_path / "out", to="yolo", split="train=0.5,val=0.5").destination
    for file in (min(out.glob(f"{folder}/train/*")) for folder in ("images", "labels")):
        file.rename(file.parent.with_name("val") / file.name)
    assert {row["file"]: row["split"] for row in gtpipe.open(out)} == {
        file.relative_to(out).as_posix(): file.parent.name for file in out.glob("images/*/*")
    }


@pytest.mark.parametrize("to", ["arrow", "images"])
def test_a_result_inside_a_folder_of_photos_is_no_part_of_it(to, tmp_path):
    photo(tmp_path / "1.jpg"), photo(tmp_path / "2.jpg")
    gtpipe.convert(tmp_path, tmp_path / "result", to=to)
    with pytest.warns(gtpipe.GtpipeWarning, match=r"only the photos were read.*: result\."):
        assert [row["file"] for row in gtpipe.open(tmp_path)] == ["1.jpg", "2.jpg"]
