"""COCO exports, as pycocotools reads them."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from rows import extents
from scenes import by_id, capture, paired, summary, written

import gtpipe
from gtpipe.perception.exporters.common import rle
from gtpipe.perception.exporters.common.polygons import outlines
from gtpipe.perception.labels.masks import InstanceMask

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")


def coco_of(source, folder, **options):
    return COCO(gtpipe.convert(source, folder, to="coco", **options).destination / "annotations/instances_train.json")


def precision_against_itself(coco, task):
    field = {"segm": "segmentation"}.get(task, task)
    found = [each for each in coco.dataset["annotations"] if task != "keypoints" or each["num_keypoints"]]
    found = [each | {"segmentation": coco.annToRLE(each)} for each in found]
    results = [{name: each[name] for name in ("image_id", "category_id", field)} | {"score": 1.0} for each in found]
    scorer = COCOeval(coco, coco.loadRes(results), task)
    if task == "keypoints":
        scorer.params.kpt_oks_sigmas = np.full(len(found[0]["keypoints"]) // 3, 0.05)
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    return scorer.stats[0]


@pytest.mark.parametrize("task", ["bbox", "segm", "keypoints"])
def test_an_export_scores_perfectly_against_itself(task, sample, tmp_path):
    assert precision_against_itself(coco_of(sample, tmp_path / "coco"), task) == pytest.approx(1)


@pytest.mark.parametrize("masks", ["rle", "polygons"])
def test_every_annotation_is_its_object(masks, sample, tmp_path):
    coco = coco_of(sample, tmp_path / "coco", masks=masks)
    for line, source in paired(tmp_path / "coco", sample):
        image, annotations = coco.imgs[line["id"]], coco.imgToAnns[line["id"]]
        assert image["camera"] == source["camera"] | {"axes": "unity_world"}
        assert line["file"] == f"images/train/{image['file_name']}"
        assert [each["instance_id"] for each in annotations] == line["instance_ids"] == list(by_id(source["boxes2d"]))
        for each, box in zip(annotations, source["boxes2d"], strict=True):
            id_ = box["instance_id"]
            np.testing.assert_array_equal(coco.annToMask(each), pixels := source["instance"].numpy() == id_)
            assert (each["area"], each["bbox"]) == (pixels.sum(), [box[n] for n in ("x", "y", "width", "height")])
            assert coco.cats[each["category_id"]]["name"] == box["label"]
            assert each["percent_visible"] == by_id(source["occlusion"])[id_]["percent_visible"]
            points = by_id(source["keypoints"]).get(id_, {"points": []})["points"]
            expected = [[point["x"], point["y"], point["state"]] for point in points] or np.zeros((8, 3))
            np.testing.assert_array_equal(np.reshape(each["keypoints"], (8, 3)), expected)
    assert np.min(coco.cats[1]["skeleton"]) == 1


@pytest.mark.parametrize("masks", ["rle", "polygons"])
def test_groceries_masks_are_those_of_unitys_pngs(masks, real_data, tmp_path):
    coco, count = coco_of(run := real_data / "solo-groceries", tmp_path / "coco", masks=masks), 0
    for image in coco.imgs.values():
        folder = run / f"sequence.{image['sequence']}"
        annotations = json.loads((folder / "step0.frame_data.json").read_text())["captures"][0]["annotations"]
        [record] = (each for each in annotations if "InstanceSegmentation" in each["@type"])
        colors = np.asarray(Image.open(folder / record["filename"]).convert("RGBA")).view(np.uint32)[..., 0]
        exported = by_id(coco.imgToAnns[image["id"]])
        for each in record["instances"]:
            pixels = colors == np.array(each["color"], np.uint8).view(np.uint32)
            assert np.array_equal(coco.annToMask(exported[each["instanceId"]]), pixels)
            assert exported[each["instanceId"]]["area"] == pixels.sum()
            count += 1
    assert count == len(coco.anns) > 170


@given(arrays(np.int32, array_shapes(min_dims=2, max_dims=2, max_side=14), elements=st.integers(-1, 3)))
def test_run_lengths_are_those_of_pycocotools(ids):
    masks = {id_: np.asfortranarray(ids == id_, np.uint8) for id_ in (1, 3, 4)}
    expected = {
        id_: (mask.sum(), coco_masks.encode(mask)["counts"].decode()) for id_, mask in masks.items() if mask.any()
    }
    assert rle.encode(ids, masks) == expected


@given(arrays(np.int32, array_shapes(min_dims=2, max_dims=2, max_side=9), elements=st.integers(0, 2)))
def test_an_objects_rings_enclose_its_pixels(ids):
    traced = outlines(InstanceMask(lambda: ids, {}), [1, 2], through_pixels=False)
    assert [sum(ring.area for ring in traced.get(id_, ())) for id_ in (1, 2)] == [(ids == id_).sum() for id_ in (1, 2)]


def test_polygons_keep_holes_islands_and_specks(tmp_path):
    masks = np.random.default_rng(0).choice(3, (12, 24, 32), p=[0.15, 0.7, 0.15])
    data = written(tmp_path / "data", [capture(mask, {1: 1, 2: 1}, {1: "a"}) for mask in masks], {1: "a"})
    coco = coco_of(data, tmp_path / "coco", masks="polygons")
    assert len(coco.anns) == 24
    for each in coco.anns.values():
        np.testing.assert_array_equal(coco.annToMask(each), masks[each["image_id"] - 1] == each["instance_id"])


def test_ids_start_at_1_and_are_unique_over_runs_and_splits(sample, stored, tmp_path):
    gtpipe.convert([sample, stored], tmp_path / "coco", to="coco", split="train=0.5,val=0.5")
    files = [json.loads(path.read_text()) for path in (tmp_path / "coco/annotations").iterdir()]
    assert len(files) == 2 and files[0]["categories"] == files[1]["categories"]
    assert sorted(each["id"] for file in files for each in file["images"]) == list(range(1, 17))
    ids = sorted(each["id"] for file in files for each in file["annotations"])
    assert ids == list(range(1, 2 * sum(len(each["boxes2d"]) for each in gtpipe.open(sample)) + 1))
    classes = [(each["id"], each["label_id"]) for each in summary(tmp_path / "coco")["classes"]]
    assert classes == [(1, 1), (2, 2), (3, 5), (4, 9), (5, 12), (6, 20)]


def test_masks_can_be_left_out(sample, tmp_path):
    for each in coco_of(sample, tmp_path / "coco", masks="None").anns.values():
        assert "segmentation" not in each and each["area"] == each["bbox"][2] * each["bbox"][3]


def test_panoptic_segments_are_the_objects_and_the_stuff(tmp_path):
    mask, classes = np.zeros((2, 24, 32), np.int32)
    mask[2:6, 2:6], mask[10:14, 2:9] = 7, 3
    classes[:12], classes[20:], classes[mask > 0], classes[16, 16] = 2, 3, 1, 1
    labels = {1: "cup", 2: "wall", 3: "floor"}
    columns = gtpipe.open(written(tmp_path / "a", [row := capture(mask, {7: 1, 3: 1}, labels)], {1: "cup"})).schema
    out = tmp_path / "out"
    kinds = {**columns, "semantic": "semantic"}
    gtpipe.write(out, [row | {"semantic": classes}], kinds=kinds, labels={"semantic": labels}, to="coco-panoptic")
    document = json.loads((out / "annotations/panoptic_train.json").read_text())
    assert [(each["name"], each["isthing"]) for each in document["categories"]] == [
        ("cup", 1),
        ("wall", 0),
        ("floor", 0),
    ]
    [annotation] = document["annotations"]
    segments = np.asarray(Image.open(out / "annotations/panoptic_train" / annotation["file_name"])) @ [1, 256, 65536]
    expected = [(1, mask == 7), (1, mask == 3), (2, classes == 2), (3, classes == 3)]
    assert {0, *(each["id"] for each in annotation["segments_info"])} == set(np.unique(segments))
    for each, (category, pixels) in zip(annotation["segments_info"], expected, strict=True):
        np.testing.assert_array_equal(segments == each["id"], pixels)
        assert (each["category_id"], each["area"], *each["bbox"]) == (category, pixels.sum(), *extents(pixels * 1)[1])


def test_a_panoptic_frame_may_be_one_pixel(tmp_path):
    data = written(tmp_path / "data", [capture(np.ones((1, 1), int), {1: 1}, {1: "dot"})], {1: "dot"})
    out = gtpipe.convert(data, tmp_path / "out", to="coco-panoptic").destination / "annotations"
    [annotation] = json.loads((out / "panoptic_train.json").read_text())["annotations"]
    [segment], pixels = annotation["segments_info"], Image.open(out / "panoptic_train" / annotation["file_name"])
    assert (segment["area"], segment["id"]) == (1, int.from_bytes(pixels.tobytes(), "little"))
