"""What holds for all the formats that trainers read."""

import json
import math
import re
import shutil
from random import Random
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from reports import content_of
from rows import extents
from scenes import ODD_LABELS, capture, paired, sources, stripes, summary, written

import gtpipe
from gtpipe.errors import DataError, UsageError

FORMATS = "coco coco-panoptic yolo yolo-seg yolo-pose yolo-obb voc kitti bop ply images mot nerfstudio".split()  # noqa: SIM905
IMAGE = "sequence.1/step0.camera.png"


def files(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def annotations(out):
    return json.loads((out / "annotations/instances_train.json").read_text())["annotations"]


@pytest.fixture
def run(sample, tmp_path):
    return shutil.copytree(sample, tmp_path / "solo")


@pytest.mark.parametrize("to", FORMATS)
def test_a_run_and_its_dataset_give_the_same_export(to, sample, stored, tmp_path):
    results = [
        gtpipe.convert(
            source, tmp_path / name, to=to, split="train=0.5,val=0.5", workers=workers, upright=to == "kitti"
        )
        for source, name, workers in ((sample, "a", 1), (stored, "b", 3))
    ]
    one, other = files(tmp_path / "a"), files(tmp_path / "b")
    images = {line["file"] for line in sources(tmp_path / "a") if to != "ply"}
    assert one.keys() == other.keys() and all(
        one[name] == other[name] for name in one.keys() - images - {".gtpipe-export"}
    )
    assert results[0].splits == summary(tmp_path / "a")["splits"] == {"train": 4, "val": 4}
    assert any("does not carry" in note and "metrics" in note for note in results[0].notes)
    for line, source in paired(tmp_path / "a", sample) if images else ():
        for name in "ab":
            np.testing.assert_array_equal(Image.open(tmp_path / name / line["file"]), source["rgb"])


@pytest.mark.parametrize("to", ["coco", "yolo-seg", "voc", "bop"])
@pytest.mark.parametrize("name", ["solo-custom-type", "solo-multistep"])
def test_unitys_runs_export_whole(name, to, real_data, tmp_path):
    result = gtpipe.convert(real_data / name, tmp_path / "out", to=to)
    assert result.written == len(gtpipe.open(real_data / name))
    assert all(line["instance_ids"] for line in sources(result.destination))


@pytest.mark.parametrize("to", ["coco", "yolo"])
def test_an_interrupted_export_resumes_to_the_same_files(to, tmp_path):
    data = written(tmp_path / "data", [stripes({1 + row // 99: ODD_LABELS[1]}) for row in range(100)], {1: "a", 2: "b"})
    options = {"to": to, "split": "train=0.7,val=0.3", "workers": 1}

    def interrupt(doing, done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        gtpipe.convert(data, tmp_path / "out", progress=interrupt, **options)
    assert not (tmp_path / "out").exists()
    resumed, whole = (gtpipe.convert(data, tmp_path / name, **options) for name in ("out", "whole"))
    assert resumed.resumed and (resumed.splits, resumed.warnings) == (whole.splits, whole.warnings)
    assert files(tmp_path / "out") == files(tmp_path / "whole")


def test_steps_change_the_labels_and_an_untouched_image_is_still_copied(run, tmp_path):
    Image.open(run / IMAGE).convert("RGB").save(run / IMAGE)
    steps = [{"use": "filter_objects", "min_pixels": 300, "min_visibility": 0.5}]
    out = gtpipe.process(run, tmp_path / "out", steps, to="coco", backend="cpu").destination
    assert 0 < len(annotations(out)) < 60
    assert all(each["area"] >= 300 and each["percent_visible"] >= 0.5 for each in annotations(out))
    assert (run / IMAGE).read_bytes() in files(out).values()


def test_masks_without_a_box_labeler_give_boxes_and_an_empty_frame_is_kept(tmp_path):
    rows = [stripes(labels := {1: "a", 5: "b"}), capture(np.zeros((24, 32), int), {}, labels)]
    data = written(tmp_path / "data", [{n: v for n, v in row.items() if n != "boxes2d"} for row in rows], labels)
    coco, yolo = (gtpipe.convert(data, tmp_path / to, to=to).destination for to in ("coco", "yolo"))
    assert [tuple(each["bbox"]) for each in annotations(coco)] == list(extents(rows[0]["instance"]).values())
    assert len(sources(coco)) == 2
    texts = [path.read_text() for path in sorted(yolo.glob("labels/*/*"), key=lambda path: path.name)]
    assert [[row[0] for row in text.splitlines()] for text in texts] == [["0", "1"], []]


def test_a_capture_without_labels_is_not_taken_for_background(tmp_path):
    row = stripes(labels := {1: "a"})
    data = written(tmp_path / "data", [row, row | {"boxes2d": None, "instance": None}], labels)
    result = gtpipe.convert(data, tmp_path / "out", to="yolo")
    assert result.written == 1 and "no labels" in result.skipped[0].reason


def test_a_missing_image_is_skipped_and_listed(run, tmp_path):
    (run / IMAGE).unlink()
    result = gtpipe.convert(run, tmp_path / "out", to="yolo")
    assert result.written == 7
    assert summary(tmp_path / "out")["skipped"] == [
        {"what": "solo, sequence 1, step 0, sensor 'camera'", "reason": "it has no image"}
    ]
    data = gtpipe.convert(run, tmp_path / "data").destination
    with pytest.raises(DataError, match=r"no image.*`strict=True`"):
        gtpipe.convert(data, tmp_path / "strict", to="yolo", strict=True)


@pytest.mark.parametrize(
    "damage", [lambda old: old[:-300], lambda old: old[:500] + b"x" * 9 + old[509:], lambda _: b"x"]
)
def test_a_damaged_image_is_not_copied(damage, run, tmp_path):
    (run / IMAGE).write_bytes(damage((run / IMAGE).read_bytes()))
    with pytest.raises(DataError, match=r"step0\.camera\.png"):
        gtpipe.convert(run, tmp_path / "out", to="yolo")
    result = gtpipe.convert(run, tmp_path / "out", to="yolo", on_error="skip", split="train=1")
    assert result.splits == {"train": 7} and len(list((tmp_path / "out").glob("*/train/*"))) == 14


def test_a_jpeg_is_copied_and_others_are_made_on_request(run, tmp_path):
    Image.open(run / IMAGE).convert("RGB").save(run / IMAGE, "JPEG")
    kept, made = (gtpipe.convert(run, tmp_path / str(jpeg), to="voc", jpeg=jpeg).destination for jpeg in (False, True))
    assert [path.read_bytes() for path in kept.glob("JPEGImages/*.jpg")] == [(run / IMAGE).read_bytes()]
    for line, source in paired(made, run):
        image = Image.open(made / line["file"])
        assert image.format == "JPEG" and np.abs(np.asarray(image, int) - source["rgb"].numpy()).mean() < 3


def test_the_user_picks_between_two_label_columns(tmp_path):
    row = stripes(labels := {1: "a", 5: "b"})
    others = [box | {"x": 20.0} for box in row["boxes2d"]]
    data = written(tmp_path / "data", [row | {"boxes2d_other": others}], labels)
    with pytest.raises(UsageError, match=r"boxes2d_other.* `pick=`"):
        gtpipe.convert(data, tmp_path / "out", to="coco")
    gtpipe.convert(data, tmp_path / "out", to="coco", pick=" Boxes2D_other")
    assert [each["bbox"][0] for each in annotations(tmp_path / "out")] == [20, 20]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": "coco", "pick": "boxes"}, "Did you mean 'boxes"),
        ({"to": "yolo", "pick": "depth"}, "no use for 'depth'"),
        ({"to": "yolo", "masks": "rle"}, "It is for: coco"),
        ({"jpeg": True}, "means nothing to `to='arrow'`"),
        ({"to": "bop", "depth_scale": 0}, "above 0"),
        ({"to": "coco", "masks": "polygon"}, "Did you mean 'polygons'"),
        ({"to": "coco", "pipeline": [{"use": "normalize"}]}, "before 'normalize'"),
        ({"to": "yolo-seg", "pipeline": {"keep": ["rgb", "boxes2d"]}}, "needs an instance or a semantic mask"),
        ({"to": "yolo-pose", "pipeline": {"keep": ["rgb", "boxes2d"]}}, "needs keypoints"),
        ({"to": "kitti", "pipeline": {"keep": ["rgb", "boxes3d"]}}, "needs 3D boxes and the camera"),
        ({"to": "ply", "pipeline": {"keep": ["rgb"]}}, "needs points"),
        ({"to": "kitti", "pipeline": [{"use": "crop_objects", "width": 8, "height": 8}]}, "whole frames"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(options, message, sample, tmp_path):
    with pytest.raises(UsageError, match=message):
        gtpipe.process(sample, tmp_path / "out", **{"pipeline": None, "backend": "cpu"} | options)
    assert not list(tmp_path.iterdir())


def test_a_image_of_another_size_than_its_labels_is_refused(tmp_path):
    row = stripes(labels := {1: "a"})
    data = written(tmp_path / "data", [row | {"rgb": row["rgb"][::2, ::2]}], labels)
    with pytest.raises(DataError, match="Its image is 16x12, but"):
        gtpipe.convert(data, tmp_path / "out", to="yolo")


def test_names_stay_text(tmp_path):
    row = stripes(ODD_LABELS) | {"run": "../my run", "sequence": 0, "step": 0, "sensor": "カメラ:1"}
    pose = {"translation": [0, 0, 5], "size": [1, 1, 1], "rotation": [0, 0, 0, 1]}
    row["boxes3d"] = [
        {name: box[name] for name in ("instance_id", "label_id", "label")} | pose for box in row["boxes2d"]
    ]
    data, names = written(tmp_path / "data", [row], ODD_LABELS), list(ODD_LABELS.values())
    coco, voc, kitti = (gtpipe.convert(data, tmp_path / to, to=to).destination for to in ("coco", "voc", "kitti"))
    categories = json.loads((coco / "annotations/instances_train.json").read_text("ascii"))["categories"]
    assert [each["name"] for each in categories] == names
    [stem] = (voc / "ImageSets/Main/train.txt").read_text("ascii").split()
    assert [each.text for each in ElementTree.parse(voc / f"Annotations/{stem}.xml").iter("name")] == names
    rows = [row.split() for row in (kitti / "training/label_2/000000.txt").read_text("utf-8").splitlines()]
    assert [(row[0], len(row)) for row in rows] == [(name.replace(" ", "_"), 15) for name in names]


def test_voc_counts_pixels_from_1_and_has_both_masks(sample, tmp_path):
    out = gtpipe.convert(sample, tmp_path / "out", to="voc").destination
    numbers = {each["name"]: each["id"] for each in summary(out)["classes"]}
    stems = (out / "ImageSets/Segmentation/train.txt").read_text().split()
    for stem, (line, source) in zip(stems, paired(out, sample), strict=True):
        objects, classes = (Image.open(out / f"Segmentation{kind}/{stem}.png") for kind in ("Object", "Class"))
        assert classes.mode == "P" and classes.getpalette()[:12] == [0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 0]
        listed = ElementTree.parse(out / f"Annotations/{stem}.xml").findall("object")
        for place, (each, id_) in enumerate(zip(listed, line["instance_ids"], strict=True), 1):
            y, x = np.nonzero(pixels := source["instance"].numpy() == id_)
            assert [int(edge.text) - 1 for edge in each.find("bndbox")] == [x.min(), y.min(), x.max(), y.max()]
            np.testing.assert_array_equal(np.asarray(objects) == place, pixels)
            assert set(np.asarray(classes)[pixels]) == {numbers[each.findtext("name")]}


def spoiled(value, random):
    """A record with some of its values missing or absurd."""
    if isinstance(value, dict):
        others = {name: None if random.random() < 0.01 else spoiled(each, random) for name, each in value.items()}
        return others | {name: value[name] for name in value.keys() & {"instance_id"}}
    if isinstance(value, list):
        return [spoiled(each, random) for each in value if not isinstance(each, dict) or random.random() > 0.01]
    if isinstance(value, int | float) and random.random() < 0.01:
        return random.choice([math.nan, math.inf, -1e300, 0.0] if isinstance(value, float) else [0, 255])
    return value


@pytest.fixture(scope="module")
def imperfect(stored, tmp_path_factory):
    data, random = gtpipe.open(stored), Random(0)
    records = "boxes2d", "boxes3d", "keypoints", "instances", "occlusion", "camera"
    rows = (
        {name: None if random.random() < 0.1 else row[name] for name in ("rgb", "instance", "semantic", "range")}
        | {name: None if random.random() < 0.1 else spoiled(row[name], random) for name in records}
        for row in [*data] * 5
    )
    return gtpipe.write(tmp_path_factory.mktemp("imperfect") / "data", rows, kinds=data.schema).destination


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("to", FORMATS)
def test_missing_and_absurd_values_never_reach_a_file(to, imperfect, tmp_path):
    options = {"coco": {"masks": "polygons"}, "kitti": {"upright": True}}.get(to, {})
    result = gtpipe.convert(imperfect, tmp_path / "out", to=to, on_error="skip", **options)
    assert result.written > 5 and result.written + len(result.skipped) == 40
    texts = [content for name, content in files(tmp_path / "out").items() if name.endswith((".txt", ".json", ".xml"))]
    assert not re.findall(rb"(?i)\b(?:nan|inf|infinity)\b", b" ".join(texts))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_missing_and_absurd_values_can_be_reported(imperfect, tmp_path):
    assert content_of(gtpipe.report(imperfect, tmp_path / "report.html"))["totals"][0]["captures"] == 40
