"""YOLO exports, against OpenCV's geometry. tests/consumers has Ultralytics itself."""

import json
import subprocess
import sys

import cv2
import numpy as np
import pytest
import yaml
from scenes import ODD_LABELS, by_id, capture, paired, stripes, written
from small_runs import write_solo

import gtpipe


def rows(export, line):
    path = (export / line["file"].replace("images", "labels")).with_suffix(".txt")
    return [np.array(row.split(" "), np.float32) for row in path.read_text().splitlines()]


def settings(export):
    return yaml.safe_load((export / "data.yaml").read_bytes())


def filled(row, shape):
    """As Ultralytics does it."""
    return cv2.fillPoly(np.zeros(shape, np.uint8), [(row[1:].reshape(-1, 2) * shape[::-1]).astype(np.int32)], 1) > 0


def test_boxes_and_classes(sample, tmp_path):
    out = gtpipe.convert(sample, tmp_path / "out", to="yolo", split="train=0.5,valid=0.5").destination
    names = dict(enumerate(["crate", "ball", "carton", "gift box", "globe", "pallet"]))
    assert settings(out) == {"train": "images/train", "val": "images/valid", "nc": 6, "names": names}
    for line, source in paired(out, sample):
        for (number, *box), own in zip(rows(out, line), source["boxes2d"], strict=True):
            assert names[number] == own["label"]
            expected = own["x"] + own["width"] / 2, own["y"] + own["height"] / 2, own["width"], own["height"]
            np.testing.assert_allclose(np.multiply(box, [192, 144] * 2), expected, atol=1e-3)


def test_names_stay_text(tmp_path):
    labels = ODD_LABELS | {13: "a\nb\x85: #"}
    out = gtpipe.convert(written(tmp_path / "data", [stripes(labels)], labels), tmp_path / "out", to="yolo").destination
    assert settings(out)["names"] == dict(enumerate(labels.values()))


def test_a_box_is_cut_off_at_the_edge_and_one_outside_is_counted(tmp_path):
    row = stripes(labels := {1: "a", 5: "b"})
    row["boxes2d"][0] |= {"x": -8.0, "width": 16.0}
    row["boxes2d"][1] |= {"x": 40.0}
    row["instance"][row["instance"] == 2] = 0
    result = gtpipe.convert(data := written(tmp_path / "data", [row], labels), tmp_path / "out", to="yolo")
    [(line, _)] = paired(result.destination, data)
    np.testing.assert_allclose(rows(result.destination, line), [[0, 4 / 32, 0.5, 8 / 32, 16 / 24]], atol=1e-6)
    assert "Objects left out, since nothing of them is in the image: 1." in result.notes


def test_a_polygon_fills_its_mask_and_little_else(sample, tmp_path):
    out = gtpipe.convert(sample, tmp_path / "out", to="yolo-seg").destination
    for line, source in paired(out, sample):
        assert line["instance_ids"] == list(by_id(source["boxes2d"]))
        for row, id_ in zip(rows(out, line), line["instance_ids"], strict=True):
            pixels = source["instance"].numpy() == id_
            drawn, is_whole = filled(row, pixels.shape), cv2.connectedComponents(pixels.view(np.uint8))[0] == 2
            assert drawn[pixels].all() and (drawn & ~pixels).sum() <= (0 if is_whole else 12)


def test_an_object_in_parts_is_one_row_and_holes_stay_open(tmp_path):
    mask = np.zeros((24, 32), np.int32)
    mask[2:10, 2:20], mask[1:11, 9:12] = 1, 2
    mask[14:22, 2:12], mask[16:20, 4:10] = 3, 0
    mask[15, 20], mask[18, 20:26] = 4, 5
    data = written(tmp_path / "data", [capture(mask, dict.fromkeys(range(1, 6), 1), {1: "a"})], {1: "a"})
    [(line, _)] = paired(out := gtpipe.convert(data, tmp_path / "out", to="yolo-seg").destination, data)
    for row, id_, bridge in zip(rows(out, line), range(1, 6), [3, 0, 0, 0, 0], strict=True):
        assert len(row) >= 7 and np.ptp(row[1:].reshape(-1, 2), axis=0).all()
        assert (filled(row, mask.shape) != (mask == id_)).sum() == bridge


def test_an_oriented_box_is_the_smallest_that_stays_in_the_image(sample, tmp_path):
    out, compared = gtpipe.convert(sample, tmp_path / "out", to="yolo-obb").destination, 0
    for line, source in paired(out, sample):
        for row, id_ in zip(rows(out, line), line["instance_ids"], strict=True):
            assert len(row) == 9 and 0 <= row[1:].min() <= row[1:].max() <= 1
            corners = row[1:].reshape(4, 2) * np.float32([192, 144])
            pixels = np.argwhere(source["instance"].numpy() == id_)[:, None, ::-1]
            points = cv2.convexHull(np.float32(pixels + np.array([[0, 0], [0, 1], [1, 0], [1, 1]])).reshape(-1, 2))
            assert min(cv2.pointPolygonTest(corners, point.tolist(), True) for point in points[:, 0]) > -0.01
            best = cv2.boxPoints(cv2.minAreaRect(points))
            if (best >= 0).all() and (best <= [192, 144]).all():
                assert cv2.contourArea(corners) == pytest.approx(cv2.contourArea(best), rel=1e-3)
                compared += 1
    assert compared > 60


def test_poses_have_every_joint_and_their_mirror_partners(sample, tmp_path):
    out = gtpipe.convert(sample, tmp_path / "out", to="yolo-pose").destination
    assert (settings(out)["kpt_shape"], settings(out)["flip_idx"]) == ([8, 3], [4, 5, 6, 7, 0, 1, 2, 3])
    for line, source in paired(out, sample):
        for row, id_ in zip(rows(out, line), line["instance_ids"], strict=True):
            points = by_id(source["keypoints"]).get(id_, {"points": []})["points"]
            expected = [[point["x"] / 192, point["y"] / 144, point["state"]] for point in points] or np.zeros((8, 3))
            np.testing.assert_allclose(row[5:].reshape(8, 3), expected, atol=1e-6)


def test_the_cache_that_ultralytics_leaves_does_not_block_overwriting(sample, tmp_path):
    out = gtpipe.convert(sample, tmp_path / "out", to="yolo").destination
    (out / "labels/train.cache").write_bytes(b"stale")
    gtpipe.convert(sample, out, to="yolo", overwrite=True)
    assert not (out / "labels/train.cache").exists()


def test_boxes_of_a_run_decode_no_pixel_and_load_no_numba(tmp_path):
    run = write_solo(tmp_path / "run", ["boxes", "instance", "semantic"], sequences=3)
    # Unity states this. Without it, one image is decoded to tell the run from other renders.
    metadata = json.loads((run / "metadata.json").read_bytes()) | {"simulationStartTime": "1/2/2023 4:05:06 PM"}
    (run / "metadata.json").write_text(json.dumps(metadata))
    code = """
import sys, gtpipe, imagecodecs
imagecodecs.png_decode = None
print(gtpipe.convert(sys.argv[1], sys.argv[2], to="yolo").written, "numba" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code, run, tmp_path / "out"]).split() == [b"3", b"False"]
