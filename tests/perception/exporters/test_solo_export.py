"""`--to solo`, held against the files that went in, read with other libraries."""

import json
import os
import shutil
import subprocess
import zipfile
from io import BytesIO

import numpy as np
import OpenEXR
import pytest
from PIL import Image
from rows import plain
from small_runs import write_solo

import gtpipe
from gtpipe.errors import ArgumentError, UsageError

pytestmark = pytest.mark.filterwarnings("ignore::gtpipe.GtpipeWarning")

REAL_RUNS = ["solo-groceries", "solo-0.10", "solo-custom-type", "solo-multistep"]
CROP = [{"use": "resize", "width": 288, "height": 180}, {"use": "crop", "x": 90, "y": 20, "width": 120, "height": 100}]


def content(path):
    if path.suffix == ".json":
        value = json.loads(path.read_bytes())
        return {k: v for k, v in value.items() if k not in ("totalFrames", "totalSequences")}
    if path.suffix == ".exr":
        return OpenEXR.File(str(path)).channels()["RGBA"].pixels.tobytes()
    return Image.open(path).convert("RGBA").tobytes() if path.suffix == ".png" else path.read_bytes()


def files_of(run):
    return {path.relative_to(run).as_posix(): path for path in (*run.glob("*.json"), *run.glob("sequence.*/*"))}


def assert_comes_back(run, tmp_path):
    gtpipe.convert(run, tmp_path / "data")
    gtpipe.convert(tmp_path / "data", tmp_path / "back", to="solo")
    before, after = files_of(run), files_of(tmp_path / "back")
    named = {
        name
        for name in before
        if name.endswith(".json")
        or any(before[name].name in frame.read_text() for frame in before[name].parent.glob("*.json"))
    }
    assert named == after.keys()
    for name in after:
        assert content(before[name]) == content(after[name]), name


def labels_and_pixels(source):
    """Without what is made anew: the run's name, the colours and the leftover JSON."""
    rows = []
    for capture in gtpipe.open(source):
        row = {name: plain(value) for name, value in capture.items() if name not in ("run", "metrics", "extras")}
        rows.append({name: value for name, value in row.items() if value is not None and name != "occlusion"})
    return rows


def assert_same_rows(source, export):
    for before, after in zip(labels_and_pixels(source), labels_and_pixels(export), strict=True):
        assert after.pop("camera") == {name: pytest.approx(value) for name, value in before.pop("camera").items()}
        assert {name: after[name] for name in before} == before


def test_the_sample_comes_back(sample, tmp_path):
    assert_comes_back(sample, tmp_path)
    assert json.loads((tmp_path / "back/metadata.json").read_bytes())["totalFrames"] == 4


@pytest.mark.parametrize("name", REAL_RUNS)
def test_unitys_runs_come_back(real_data, name, tmp_path):
    assert_comes_back(real_data / name, tmp_path)


def test_custom_fields_types_sensors_files_and_frames_without_a_camera_come_back(solo_run, tmp_path):
    solo_run.frame["weather"] = {"rain": 0.5}
    solo_run.capture["matrix"][6] = 1.2345678912345678e-11
    mine = {"@type": "Mine", "id": "mine", "filename": "flow.raw", "values": [{"a": [1, None], "filename": "a.bin"}]}
    solo_run.capture["annotations"].append(mine)
    solo_run.frame["captures"].insert(1, {"@type": "Lidar", "id": "lidar", "annotations": [{"filename": "cloud.bin"}]})
    solo_run.frame["metrics"].append({"@type": "Rate", "id": "rate", "sensorId": "lidar", "value": 3})
    solo_run.frame["metrics"].append(solo_run.record("OcclusionMetric"))
    del solo_run.record("BoundingBox2DAnnotation")["description"]
    solo_run.record("BoundingBox2DAnnotation")["values"][1]["price"] = 2.5
    solo_run.record("BoundingBox3DAnnotation")["values"][0] |= {"velocity": [1.0, 0, 0], "size": ["NaN", "Infinity", 1]}
    solo_run.record("KeypointAnnotation")["values"][0]["keypoints"][2]["confidence"] = 0.5
    solo_run.record("SemanticSegmentationAnnotation")["instances"][0]["pixelValue"] = [255, 255, 254, 255]
    solo_run.record("RenderedObjectInfoMetric")["values"][0]["labelId"] = 77
    solo_run.record("InstanceSegmentationAnnotation")["instances"].pop()
    solo_run.file("NormalAnnotation").unlink()
    image = np.array(Image.open(solo_run.file()))
    image[3, 4, 3] = 7
    Image.fromarray(image).save(solo_run.file())
    for name in ("flow.raw", "a.bin", "cloud.bin"):
        (solo_run.folder / name).write_text(name)
    for sequence, step in ((-1, 0), (0, 2), (0, 10), (4, 0)):
        path = solo_run.root / f"sequence.{sequence}" / f"step{step}.frame_data.json"
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps({"step": step, "metrics": [{"id": "score", "filename": f"{step}.txt"}]}))
        path.with_name(f"{step}.txt").write_text(str(sequence))
    assert_comes_back(solo_run.save(), tmp_path)
    dataset = gtpipe.open(tmp_path / "data")
    assert [len(row["extras"].get("@frames", ())) for row in dataset] == [1, 0, 3, 0]
    assert zipfile.ZipFile(BytesIO(dataset[0]["files"].buffer)).read("sequence.0/flow.raw") == b"flow.raw"


def test_what_a_column_holds_is_not_repeated(sample):
    text = str(gtpipe.open(sample, columns=["metrics", "extras"]).table().to_pylist())
    for key in ("origin", "translation", "location", "visiblePixels", "percentVisible", "dimension", "@type"):
        assert f'"{key}"' not in text


@pytest.mark.parametrize("keep", [None, ["rgb", "instance", "instances", "semantic", "boxes2d", "keypoints", "camera"]])
def test_after_a_pipeline_it_has_the_new_pixels_labels_and_matrix(sample, tmp_path, keep):
    pipeline = {"step": CROP} | ({"keep": keep} if keep else {})
    gtpipe.process(sample, tmp_path / "data", pipeline, backend="cpu")
    gtpipe.process(sample, tmp_path / "solo", pipeline, backend="cpu", to="solo")
    assert_same_rows(tmp_path / "data", tmp_path / "solo")
    assert gtpipe.validate(tmp_path / "solo").ok

    frame, source = (
        json.loads((run / "sequence.0/step0.frame_data.json").read_bytes()) for run in (tmp_path / "solo", sample)
    )
    capture, old = (next(each for each in f["captures"] if each["id"] == "camera") for f in (frame, source))
    fx, fy, cx, cy = old["matrix"][0] * 144, old["matrix"][4] * 90, 144 - 90, 90 - 20
    assert capture["dimension"] == [120, 100]
    assert [capture["matrix"][at] for at in (0, 4, 6, 7)] == pytest.approx([fx / 60, fy / 50, 1 - cx / 60, cy / 50 - 1])
    if keep is None:
        count = next(each for each in frame["metrics"] if each["id"] == "ObjectCount")
        assert sum(each["count"] for each in count["values"]) == len(gtpipe.open(tmp_path / "data")[0]["instances"])


def test_a_mask_without_its_list_takes_its_labels_from_the_boxes(sample, tmp_path):
    gtpipe.process(sample, tmp_path / "solo", {"keep": ["instance", "boxes2d", "camera"]}, backend="cpu", to="solo")
    before, after = gtpipe.open(sample)[0], gtpipe.open(tmp_path / "solo")[0]
    assert plain(after["instance"]) == plain(before["instance"]) and "rgb" not in after
    assert {(o["instance_id"], o["label"]) for o in after["instances"]} == {
        (o["instance_id"], o["label"]) for o in before["boxes2d"]
    }


def test_what_solo_cannot_hold_is_said(sample, feed, tmp_path):
    assert "image" in gtpipe.process(sample, tmp_path / "a", feed, backend="cpu", to="solo").notes[0]
    with pytest.raises(ArgumentError, match="camera"):
        gtpipe.process(sample, tmp_path / "b", {"keep": ["rgb"]}, backend="cpu", to="solo")


def test_merged_runs_become_one_run(sample, tmp_path):
    runs = [shutil.copytree(sample, tmp_path / name) for name in "ab"]
    gtpipe.convert(runs, tmp_path / "solo", to="solo")
    dataset = gtpipe.open(tmp_path / "solo")
    assert [(row["sequence"], row["extras"]["origin"]["run"]) for row in dataset[::4]] == list(enumerate("aabb"))
    assert [row["boxes3d"] for row in dataset] == [row["boxes3d"] for row in gtpipe.open(sample)] * 2


@pytest.mark.parametrize("name", ["../../up", "a/b", "C:\\x", "con", "x" * 400, "a\nb", ".."])
def test_no_id_leads_outside_the_destination(solo_run, tmp_path, name):
    solo_run.capture["id"] = solo_run.record("DepthAnnotation")["id"] = name
    solo_run.capture["filename"] = "../sequence.0/step0.camera.png"
    before = {*solo_run.save().parent.rglob("*")}
    for to in ("solo", "npz", "arrow"):
        gtpipe.convert(solo_run.root, tmp_path / "out" / "dst", to=to, overwrite=True)
        assert {path for path in tmp_path.rglob("*") if not path.is_relative_to(tmp_path / "out/dst")} == before | {
            tmp_path / "out"
        }
        assert_same_rows(solo_run.root, tmp_path / "out" / "dst")


READ_WITH_PYSOLOTOOLS = """
import json, sys
from pysolotools.consumers import Solo
def boxes(path):
    captures = [c for frame in Solo(path).frames() for c in sorted(frame.captures, key=lambda c: c.id)]
    return [[v.origin for a in c.annotations if "2D" in a.type for v in a.values] for c in captures]
print(json.dumps(list(map(boxes, sys.argv[1:]))))
"""


@pytest.mark.skipif("PYSOLOTOOLS_PYTHON" not in os.environ, reason="PYSOLOTOOLS_PYTHON names no interpreter")
def test_unitys_reader_reads_every_kind_of_export(sample, real_data, tmp_path):
    jobs = [(real_data / name, None) for name in (*REAL_RUNS[:3], "legacy-people", "legacy-cube-3d")]
    jobs += [(real_data / "solo-multistep", [{"use": "resize", "width": 64, "height": 48}])]
    jobs += [([real_data / name for name in ("solo-groceries", "legacy-people")], None), (sample, None), (sample, CROP)]
    jobs += [(sample, {"keep": ["rgb", "instance", "semantic", "depth", "boxes2d", "keypoints", "camera"]})]
    outputs = [
        gtpipe.process(src, tmp_path / str(at), steps, backend="cpu", to="solo").destination
        for at, (src, steps) in enumerate(jobs)
    ]
    found = subprocess.check_output([os.environ["PYSOLOTOOLS_PYTHON"], "-c", READ_WITH_PYSOLOTOOLS, *outputs])
    assert json.loads(found) == [
        [[[box["x"], box["y"]] for box in row.get("boxes2d") or ()] for row in gtpipe.open(output)]
        for output in outputs
    ]


def test_objects_that_only_a_metric_lists_keep_their_names_through_a_merge(real_data, tmp_path):
    sources = [real_data / name for name in ("solo-custom-type", "legacy-cube-3d", "legacy-people")]
    gtpipe.convert(sources, tmp_path / "solo", to="solo")
    before, after = (gtpipe.open(each).table()["instances"].to_pylist() for each in (sources, tmp_path / "solo"))
    assert after == before
    [person] = {(each["label_id"], each["label"]) for each in after[10]}
    metrics = json.loads((tmp_path / "solo/metric_definitions.json").read_text())["metricDefinitions"]
    tables = [{each["label_id"]: each["label_name"] for each in entry["spec"]} for entry in metrics if "spec" in entry]
    assert person[0] != 1
    assert [table[person[0]] for table in tables] == ["person"]


@pytest.mark.parametrize("to", ["solo", "npz"])
def test_a_stale_column_does_not_come_back_as_up_to_date(to, tmp_path):
    steps = [{"use": "range"}, {"use": "ops.clip", "input": "depth", "min": 0.0, "max": 1.0}]
    result = gtpipe.process(
        write_solo(tmp_path / "run", ["depth"], sequences=1), tmp_path / "out", steps, to=to, backend="cpu"
    )
    schema = gtpipe.open(result.destination).schema
    assert [name for name in ("depth", "range") if name in schema and not schema[name].superseded_by] == ["depth"]
    assert ("range" in result.schema) == (to == "npz")


@pytest.mark.parametrize("step", [{"use": "cast", "input": "rgb", "to": "Float"}, {"use": "normalize"}], ids=str)
def test_an_image_that_is_not_bytes_is_refused(step, tmp_path):
    with pytest.raises(UsageError, match=r"image of bytes.*'rgb' is Float"):
        gtpipe.process(write_solo(tmp_path / "run", sequences=1), tmp_path / "out", [step], to="solo", backend="cpu")


def test_npz_exports_of_two_runs_of_one_name_share_no_file_name(tmp_path):
    runs = [write_solo(tmp_path / str(seed) / "solo", sequences=1, seed=seed) for seed in (1, 2)]
    exports = [gtpipe.convert(run, run.parent / "out", to="npz").destination for run in runs]
    assert len({path.name for export in exports for path in export.glob("*.npz")}) == 2
