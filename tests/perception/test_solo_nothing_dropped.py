"""A run's frames can be put together again from the columns, by the rules of docs/data.md alone."""

import json

import pytest

from gtpipe.perception import Dataset
from gtpipe.perception.sources import open_source

PROJECTIONS = {"perspective": "Perspective", "orthographic": "Isometric", "fisheye": "fisheye"}


def restored(rest, implied):
    added = ("@absent", "@column", "@each", "@capture", "@order", "@sensors", "@frames")
    return {k: v for k, v in (implied | rest).items() if k not in (*added, *rest.get("@absent", ()))}


def as_solo(kind, found, rest):
    solo = {"instanceId": found["instance_id"]}
    if kind == "occlusion":
        names = ("percentVisible", "percentInFrame", "visibilityInFrame")
        return solo | dict(zip(names, list(found.values())[1:], strict=True)) | rest
    solo["labelId"] = found["label_id"]
    if kind == "keypoints":
        points = [
            {"index": p["index"], "location": [p["x"], p["y"]], "state": p["state"]}
            | ({"cameraCartesianLocation": p["position"]} if p["position"] else {})
            | more
            for p, more in zip(found["points"], rest.get("keypoints") or [{}] * 99, strict=False)
        ]
        return solo | {"pose": found["pose"]} | rest | {"keypoints": points}
    if kind == "info":
        return solo | {"color": found["color"], "visiblePixels": found["visible_pixels"]} | rest
    solo["labelName"] = found["label"]
    if kind == "boxes2d":
        return solo | {"origin": [found["x"], found["y"]], "dimension": [found["width"], found["height"]]} | rest
    return solo | {k: found[k] for k in ("translation", "size", "rotation", "color") if k in found} | rest


def rebuild_record(rest, implied, row, schema):
    column = schema[rest["@column"]] if "@column" in rest else None
    kind = column and column.kind.name
    if kind in ("depth", "range"):
        implied = implied | {"measurementStrategy": kind.title()}
    record = restored(rest, implied)
    is_info = record["@type"].endswith("RenderedObjectInfoMetric")
    if column and column.is_tensor and row[column.name]:
        record.setdefault("dimension", list(row[column.name].shape[1::-1]))
    if kind == "semantic":
        for listed in record.get("instances", ()):
            listed.setdefault("pixelValue", column.details["palette"][listed["labelName"]])
    elif column and (column.objects or not column.is_tensor):
        key, objects = "instances" if column.objects else "values", row[column.objects or column.name]
        own = rest.get(key) or [{}] * len(objects)
        if objects:
            record[key] = [
                as_solo("info" if is_info else kind, found, rest.get("@each", {}) | more)
                for found, more in zip(objects, own, strict=True)
            ]
    elif is_info and "values" in record:
        listed = {found["instance_id"]: found for found in row["instances"]}
        record["values"] = [
            as_solo("info", listed[more["instanceId"]], more) if more["instanceId"] in listed else more
            for more in record["values"]
        ]
    return record


def rebuild_frames(source):
    defined = {
        entry["id"]: {key: entry[key] for key in ("@type", "description") if key in entry}
        for name, file in source.provenance[0]["files"].items()
        if name != "metadata.json"
        for entries in file.values()
        for entry in entries
    }
    frames, captures, metrics = {}, {}, {}
    for row in Dataset(source):
        key, extras, camera = (row["sequence"], row["step"]), row["extras"], row["camera"]
        frames[key] = restored(extras, {"sequence": key[0], "step": key[1]})
        frames |= {(other["sequence"], other["step"]): other["data"] for other in extras.get("@frames", ())}
        implied = defined[row["sensor"]] | {"projection": PROJECTIONS[camera["projection"]]}
        capture = restored(extras["@capture"], implied)
        width, height = camera["width"], camera["height"]
        capture |= {"id": row["sensor"], "dimension": [width, height]}
        capture |= {name: camera[name] for name in ("position", "rotation")}
        entries = [2 * camera["fx"] / width, 2 * camera["fy"] / height]
        entries += [1 - 2 * camera["cx"] / width, 2 * camera["cy"] / height - 1]
        capture["matrix"] = [float(f"{entries.pop(0):.9g}") if m is None else m for m in capture["matrix"]]
        capture["annotations"] = [
            rebuild_record(rest, defined.get(rest["id"], {}) | {"sensorId": row["sensor"]}, row, source.schema)
            for rest in capture["annotations"]
        ]
        order = extras.get("@order", {"capture": 0, "metrics": range(len(row["metrics"]))})
        captures.setdefault(key, {})[order["capture"]] = capture
        captures[key] |= dict(enumerate(extras.get("@sensors", ()), 1000))
        for at, rest in zip(order["metrics"], row["metrics"], strict=True):
            record = rebuild_record(rest, defined.get(rest["id"], {}), row, source.schema)
            metrics.setdefault(key, {})[at] = record
    for name, lists in (("captures", captures), ("metrics", metrics)):
        for key, items in lists.items():
            frames[key][name] = [items[at] for at in sorted(items)]
    return frames


def assert_nothing_dropped(root):
    on_disk = {
        (int(path.parent.suffix[1:]), int(path.name.split(".")[0][4:])): json.loads(path.read_bytes())
        for path in root.glob("sequence.*/*.frame_data.json")
    }
    source = open_source(root)
    assert rebuild_frames(source) == on_disk
    assert source.provenance[0]["files"] == {p.name: json.loads(p.read_bytes()) for p in root.glob("*.json")}


def test_the_sample(sample):
    assert_nothing_dropped(sample)


@pytest.mark.parametrize("name", ["solo-groceries", "solo-0.10", "solo-custom-type", "solo-multistep"])
def test_unitys_runs(real_data, name):
    assert_nothing_dropped(real_data / name)


def test_custom_fields_types_sensors_and_frames_without_a_camera(solo_run):
    solo_run.frame["weather"] = {"rain": 0.5}
    solo_run.capture["matrix"][6] = 0.25
    solo_run.capture["annotations"].append({"@type": "Mine", "id": "mine", "values": [{"a": [1, None]}]})
    solo_run.frame["captures"].append({"@type": "Lidar", "id": "lidar", "annotations": [{"id": "points"}]})
    solo_run.frame["metrics"].append({"@type": "Rate", "id": "rate", "sensorId": "lidar", "value": 3})
    solo_run.frame["metrics"].append(solo_run.record("OcclusionMetric"))
    del solo_run.record("BoundingBox2DAnnotation")["description"]
    solo_run.record("BoundingBox2DAnnotation")["values"][1]["price"] = 2.5
    solo_run.record("BoundingBox3DAnnotation")["values"][0]["velocity"] = [1.0, 0.0, 0.0]
    solo_run.record("KeypointAnnotation")["values"][0]["keypoints"][2]["confidence"] = 0.5
    solo_run.record("SemanticSegmentationAnnotation")["instances"][0]["pixelValue"] = [255, 255, 254, 255]
    solo_run.record("RenderedObjectInfoMetric")["values"][0]["labelId"] = 77
    solo_run.record("InstanceSegmentationAnnotation")["instances"].pop()
    solo_run.file("NormalAnnotation").unlink()
    for sequence, step in ((-1, 0), (0, 2), (0, 10), (4, 0)):
        path = solo_run.root / f"sequence.{sequence}" / f"step{step}.frame_data.json"
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps({"step": step, "metrics": [{"id": "score", "value": sequence}]}))
    assert_nothing_dropped(solo_run.save())
    kept = [len(row["extras"].get("@frames", ())) for row in Dataset(open_source(solo_run.root))]
    assert kept == [1, 0, 3, 0]


def test_what_a_column_holds_is_not_repeated(sample):
    text = str(open_source(sample).read([0, 1], ["metrics", "extras"]).records.to_pylist())
    for key in ("origin", "translation", "location", "visiblePixels", "percentVisible", "dimension", "@type"):
        assert f'"{key}"' not in text
