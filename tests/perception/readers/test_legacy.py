import json
import pickle

import numpy as np
import pytest
from legacy_writer import LegacyRun
from PIL import Image
from rows import plain, rows_of

import gtpipe
from gtpipe.errors import DataError, GtpipeWarning
from gtpipe.perception.labels.geometry import rotation_matrix

pytestmark = pytest.mark.filterwarnings("ignore::gtpipe.GtpipeWarning")

PIXELS = ["rgb", "instance", "semantic", "depth", "normal", "position"]


@pytest.fixture
def legacy(sample, tmp_path):
    return LegacyRun(sample, tmp_path / "old")


def test_it_fills_the_same_columns_as_solo(legacy, sample):
    dataset = gtpipe.open(legacy.save(encoding="utf-8-sig", newline="\r\n"))
    for old, new in zip(pickle.loads(pickle.dumps(dataset)), gtpipe.open(sample)[::2], strict=True):
        for name in ("sequence", "step", "sensor", "camera", "boxes2d", "boxes3d", "instances", *PIXELS):
            assert plain(old[name]) == plain(new[name]), name
        for found in new["keypoints"]:
            found["points"] = [point | {"position": None} for point in found["points"]]
        assert old["keypoints"] == new["keypoints"]
    assert dataset[1]["extras"]["frame"] == 3
    assert rows_of(legacy.folder) == rows_of(legacy.root)


def test_without_definitions_the_fields_tell_the_types(legacy, sample):
    legacy.definitions = None
    legacy.captures[0]["annotations"] = [each | {"values": []} for each in legacy.captures[0]["annotations"]]
    dataset = gtpipe.open(legacy.save())
    assert dataset[0]["boxes2d"] == dataset[0]["boxes3d"] == []
    assert dataset[1]["boxes2d"] == gtpipe.open(sample)[2]["boxes2d"]
    assert dataset[1]["semantic"].numpy().max() == 0 > dataset[1]["semantic"].numpy().min()


def test_the_poses_of_ego_and_sensor_are_combined(legacy):
    half = 0.5**0.5
    legacy.captures[0]["ego"] |= {"translation": [1, 2, 3], "rotation": [0, half, 0, half]}
    legacy.captures[0]["sensor"] |= {"translation": [0.5, 0, 0], "rotation": [half, 0, 0, half]}
    camera = gtpipe.open(legacy.save())[0]["camera"]
    about_x, about_y = np.array([[1, 0, 0], [0, 0, -1], [0, 1, 0]]), np.array([[0, 0, 1], [0, 1, 0], [-1, 0, 0]])
    assert camera["position"] == [1.5, 2, 3]
    assert rotation_matrix(camera["rotation"]) == pytest.approx(about_x @ about_y)


def test_the_size_is_the_images_and_never_a_guess(legacy):
    (legacy.root / "RGB3c/rgb_2.png").unlink()
    Image.new("RGB", (40, 30)).save(legacy.root / "RGB3c/rgb_3.png", "JPEG")
    without, small = (row["camera"] for row in gtpipe.open(legacy.save())[:2])
    assert [without[name] for name in ("width", "height", "fx", "fy", "cx", "cy")] == [None] * 6
    assert (small["width"], small["cy"]) == (40, 15)


def test_a_mask_object_without_a_box_has_no_label(legacy):
    for each in legacy.captures[0]["annotations"]:
        if "bounding" in each["id"]:
            each["values"] = []
    assert {each["label"] for each in gtpipe.open(legacy.save())[0]["instances"]} == {None}


def test_custom_records_and_metrics_without_a_capture_are_kept(legacy):
    legacy.definitions.append(None)
    legacy.captures[0]["annotations"].append({"id": "mine", "model_type": "m", "things": [{"instance_id": 1, "a": 2}]})
    stray = {"capture_id": None, "sequence_id": "nowhere", "step": 0, "metric_definition": "seed", "values": [7]}
    legacy.metrics.insert(2, stray)
    legacy.metrics[0]["values"] = [{}, {}]
    dataset = gtpipe.open(legacy.save())
    assert dataset[1]["extras"]["metricsWithoutCapture"] == [stray]
    assert dataset[0]["metrics"][0]["values"] == [{}, {}]
    assert dataset.objects()["a"].drop_null().to_pylist() == [2]


@pytest.mark.parametrize("was_killed", [True, False])
def test_the_whole_records_of_a_cut_off_chunk_are_kept(legacy, was_killed):
    legacy.captures += [legacy.captures[3] | {"step": 2}]
    legacy.definitions = None if was_killed else legacy.definitions
    chunk = legacy.save() / "Dataset1f/captures_001.json"
    chunk.write_bytes(chunk.read_bytes()[:-500])
    if not was_killed:
        with pytest.raises(DataError, match=r"captures_001.json.*cut off.*`on_error='skip'`"):
            gtpipe.open(legacy.root)
    with pytest.warns(GtpipeWarning, match="captures_001.json"):
        assert len(gtpipe.open(legacy.root, on_error="stop" if was_killed else "skip")) == 4


def test_a_wrong_value_is_named_by_its_place_in_the_legacy_file(legacy):
    next(each for each in legacy.captures[1]["annotations"] if each["id"] == "bounding box 3")["values"][2]["x"] = (
        "left"
    )
    with pytest.raises(DataError, match=r"captures_000.json: captures\[1\].annotations\[\d\].values\[2\].x should be"):
        gtpipe.open(legacy.save())
    assert len(gtpipe.open(legacy.root, on_error="skip")) == 3


def test_a_filename_may_not_lead_outside(legacy):
    legacy.captures[0]["filename"] = "..\\rgb_2.png"
    with pytest.raises(DataError, match="leads outside"):
        gtpipe.open(legacy.save())


def test_as_solo_it_has_the_same_rows(legacy, tmp_path):
    gtpipe.convert(legacy.save(), tmp_path / "solo", to="solo")
    for old, new in zip(rows_of(legacy.root), rows_of(tmp_path / "solo"), strict=True):
        assert all(old[name] == new[name] for name in old.keys() - {"run", "metrics", "extras"})


def test_unitys_people(real_data, tmp_path):
    [file] = (real_data / "legacy-people").glob("*/captures_000.json")
    gtpipe.convert(real_data / "legacy-people", tmp_path / "data")
    dataset = gtpipe.open(tmp_path / "data")
    for row, capture in zip(dataset, json.loads(file.read_bytes())["captures"], strict=True):
        boxes, people = (each["values"] for each in capture["annotations"])
        assert [(box["instance_id"], box["x"], box["height"]) for box in row["boxes2d"]] == [
            (box["instance_id"], box["x"], box["height"]) for box in boxes
        ]
        assert [p["y"] for o in row["keypoints"] for p in o["points"]] == [
            p["y"] for o in people for p in o["keypoints"]
        ]
        assert row["camera"]["rotation"] == pytest.approx(capture["ego"]["rotation"], abs=1e-6)
        assert (row["camera"]["width"] is None) == (row["rgb"] is None)
    metrics = sum(len(json.loads(path.read_bytes())["metrics"]) for path in file.parent.glob("metrics_*"))
    assert sum(len(row["metrics"]) + len(row["extras"].get("metricsWithoutCapture", ())) for row in dataset) == metrics
    assert len(dataset.schema["keypoints"].details["template"]["keypoints"]) == 17


def test_unitys_cube_is_seen_by_an_orthographic_camera(real_data):
    dataset = gtpipe.open(real_data / "legacy-cube-3d")
    camera = dataset[0]["camera"]
    assert (len(dataset), camera["projection"], camera["fy"]) == (10, "orthographic", camera["height"] / 2)
    assert dataset[0]["boxes3d"][0]["translation"] == [-0.461782932, -0.3718773, 2.18606114]
    assert dataset.labels("boxes3d") == {1: "cube_position"}
