"""The sample's first camera, written again as Perception 0.9 would have."""

import json
import shutil

TYPES = {
    "BoundingBox2DAnnotation": "bounding box",
    "BoundingBox3DAnnotation": "bounding box 3D",
    "KeypointAnnotation": "keypoints",
    "InstanceSegmentationAnnotation": "instance segmentation",
    "SemanticSegmentationAnnotation": "semantic segmentation",
}
IDENTITY = {"translation": [0.0, 0.0, 0.0], "rotation": [0.0, 0.0, 0.0, 1.0]}


def named(parts, values, scale=None):
    return {part: value / scale if scale else value for part, value in zip(parts, values, strict=False)}


def legacy_object(name, found):
    ids = {"instance_id": found["instanceId"], "label_id": found["labelId"]}
    if name == "instance segmentation":
        return {"instance_id": found["instanceId"], "color": named("rgba", found["color"])}
    if name == "keypoints":
        points = [{"index": p["index"], "state": p["state"], **named("xy", p["location"])} for p in found["keypoints"]]
        return ids | {"template_guid": "t", "pose": found["pose"], "keypoints": points}
    ids["label_name"] = found["labelName"]
    if name == "bounding box":
        return ids | named(["x", "y", "width", "height"], found["origin"] + found["dimension"])
    return ids | {key: named("xyzw", found[key]) for key in ("translation", "size", "rotation", "velocity")}


class LegacyRun:
    """`captures`, `metrics` and `definitions` can be changed before `save`."""

    def __init__(self, sample, root):
        self.root, self.folder = root, root / "Dataset1f"
        self.folder.mkdir(parents=True)
        self.captures, self.metrics, self._palette = [], [], {}
        for number, path in enumerate(sorted(sample.glob("sequence.*/*.json")), 2):
            self._add(json.loads(path.read_bytes()), path.parent, number)
        self.definitions = [{"id": f"id of {name}", "name": name} for name in TYPES.values()]
        defined = json.loads((sample / "annotation_definitions.json").read_bytes())["annotationDefinitions"]
        self.definitions[0]["spec"] = next(each["spec"] for each in defined if "spec" in each)
        self.definitions[-1]["spec"] = [
            {"label_name": label, "pixel_value": named("rgba", color, 255)} for label, color in self._palette.items()
        ]

    def _add(self, frame, folder, number):
        def copied(record, name):
            (self.root / name).parent.mkdir(exist_ok=True)
            shutil.copy(folder / record["filename"], self.root / name)
            return name

        capture = next(each for each in frame["captures"] if each["id"] == "camera")
        place = {"sequence_id": "zy"[frame["sequence"]] * 8, "step": frame["step"]}
        annotations = []
        for each in capture["annotations"]:
            if (name := TYPES.get(each["@type"].rpartition(".")[2])) is None:
                annotations.append(each | {"filename": copied(each, f"camera.{each['id']}/{number}.exr")})
                continue
            record = {"id": f"{name} {number}", "annotation_definition": f"id of {name}"}
            if "filename" in each:
                record["filename"] = copied(each, f"{name.title().replace(' ', '')}7a/mask_{number}.png")
            if name == "semantic segmentation":
                self._palette |= {listed["labelName"]: listed["pixelValue"] for listed in each["instances"]}
            else:
                record["values"] = [legacy_object(name, found) for found in each.get("values") or each["instances"]]
            annotations.append(record)
        matrix = [capture["matrix"][at : at + 3] for at in (0, 3, 6)]
        self.captures.append(
            place
            | {
                "id": f"capture {number}",
                "timestamp": frame["timestamp"],
                "sensor": {"sensor_id": "camera", "camera_intrinsic": matrix, **IDENTITY},
                "ego": {"translation": capture["position"], "rotation": capture["rotation"], "velocity": None},
                "filename": copied(capture, f"RGB3c/rgb_{number}.png"),
                "format": "PNG",
                "annotations": annotations,
            }
        )
        info = next(each for each in frame["metrics"] if each["id"] == "RenderedObjectInfo")["values"]
        values = [
            {"label_id": o["labelId"], "instance_id": o["instanceId"], "visible_pixels": o["visiblePixels"]}
            for o in info
        ]
        self.metrics.append(place | {"capture_id": f"capture {number}", "metric_definition": "info", "values": values})

    def save(self, **options):
        files = {"captures_000": self.captures[:3], "captures_001": self.captures[3:], "metrics_000": self.metrics}
        for name, records in (
            files | ({"annotation_definitions": self.definitions} if self.definitions else {})
        ).items():
            text = json.dumps({"version": "0.0.1", name.rstrip("_01"): records}, indent=2)
            (self.folder / f"{name}.json").write_text(text, **options)
        return self.root
