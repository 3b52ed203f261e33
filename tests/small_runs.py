"""Tiny SOLO and legacy runs whose right labels can be worked out by hand.

A scene is a list of rectangles that face the camera; the nearer one hides the farther. For example:

    write_solo(tmp_path / "run", ["boxes", "instance"], sequences=10)
    write_solo(tmp_path / "run", scene=truck_with_cargo)  # a parent and its children
    write_legacy(tmp_path / "old", ["instance", "info"], steps=2, edit=lambda frame: ...)
"""

import json
from dataclasses import dataclass
from pathlib import Path

import imagecodecs
import numpy as np
import OpenEXR

WIDTH, HEIGHT, FOCAL_LENGTH = 64, 48, 50.0
LABELS = {"crate": 1, "barrel": 2, "cone": 3, "truck": 4}
JOINTS = "left_corner", "right_corner", "foot"
UNITY = "type.unity.com/unity.solo."

ANNOTATION_TYPES = {
    "boxes": "BoundingBox2DAnnotation",
    "boxes3d": "BoundingBox3DAnnotation",
    "keypoints": "KeypointAnnotation",
    "instance": "InstanceSegmentationAnnotation",
    "semantic": "SemanticSegmentationAnnotation",
    "depth": "DepthAnnotation",
}
METRIC_TYPES = {"info": "RenderedObjectInfoMetric", "count": "ObjectCountMetric"}
LEGACY_NAMES = {
    "boxes": "bounding box",
    "instance": "instance segmentation",
    "semantic": "semantic segmentation",
    "info": "rendered object info",
    "count": "object count",
}
MATRIX = [2 * FOCAL_LENGTH / WIDTH, 0.0, 0.0, 0.0, 2 * FOCAL_LENGTH / HEIGHT, 0.0, 0.0, 0.0, -1.0006]
UPRIGHT = [0.0, 0.0, 0.0, 1.0]


@dataclass(frozen=True)
class Rectangle:
    instance_id: int
    label: str
    box: tuple[int, int, int, int]
    """x, y, width and height in pixels, hidden parts included."""
    depth: float = 2.0
    parent: int | None = None

    def in_camera(self, u, v):
        """The point of its plane at a place in the image, in Unity's camera axes."""
        metres_per_pixel = self.depth / FOCAL_LENGTH
        return [(u - WIDTH / 2) * metres_per_pixel, (HEIGHT / 2 - v) * metres_per_pixel, self.depth]


def crate_and_cone(number):
    """Two objects apart, in another place in each of the first 100 frames."""
    return [
        Rectangle(1, "crate", (4 + number % 10, 5, 20, 12)),
        Rectangle(2, "cone", (42, 14 + number // 10 % 10, 10, 18), depth=3.0),
    ]


def truck_with_cargo(number):
    """The truck's own pixels are (24, 22, 16, 10). With its cargo, its box is (12, 10, 38, 22)."""
    return [
        Rectangle(1, "truck", (24, 22, 16, 10)),
        Rectangle(2, "crate", (12, 18, 10, 10), parent=1),
        Rectangle(3, "barrel", (42, 10, 8, 14), parent=1),
    ]


def instance_color(instance_id):
    return [instance_id * 70 % 256, 255 - instance_id, 90, 255]


def class_color(label):
    code = sum(label.encode())
    return [code % 256, code * 7 % 256, 200, 255]


class View:
    """What one camera sees of a scene. Only the objects that have a pixel and are in `labels` are listed."""

    def __init__(self, rectangles, labels, noise_seed):
        self.rectangles, self.labels = rectangles, labels
        self.ids = np.zeros((HEIGHT, WIDTH), np.int32)
        for each in sorted(rectangles, key=lambda each: -each.depth):
            x, y, width, height = each.box
            self.ids[max(y, 0) : y + height, max(x, 0) : x + width] = each.instance_id
        self.visible = [each for each in rectangles if each.instance_id in self.ids]
        self.listed = [each for each in self.visible if each.label in labels]
        noise = np.random.default_rng(noise_seed).integers(0, 12, (HEIGHT, WIDTH, 4), np.uint8)
        self.rgb = self.painted(lambda each: [250 - 9 * each.instance_id % 90, 170, 120, 255], [40, 40, 40, 255])
        self.rgb[..., :3] -= noise[..., :3]
        self.masks = {
            "instance": self.painted(lambda each: instance_color(each.instance_id), [0, 0, 0, 255]),
            "semantic": self.painted(lambda each: class_color(each.label), [0, 0, 0, 255]),
        }

    def painted(self, color_of, background, dtype=np.uint8):
        image = np.full((HEIGHT, WIDTH, 4), background, dtype)
        for each in self.visible:
            image[self.ids == each.instance_id] = color_of(each)
        return image

    def children(self, parent):
        return [each for each in self.rectangles if each.parent == parent.instance_id]

    def family(self, parent):
        return [parent.instance_id, *(id_ for child in self.children(parent) for id_ in self.family(child))]

    def box(self, rectangle):
        """Around the visible pixels of an object and of its descendants."""
        rows, columns = np.nonzero(np.isin(self.ids, self.family(rectangle)))
        return [float(value) for value in (columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1)]

    def area(self, rectangle):
        return int((self.ids == rectangle.instance_id).sum())

    def counts(self):
        return {name: sum(each.label == name for each in self.listed) for name in self.labels}


@dataclass
class Frame:
    """What an `edit` function gets, and may change, before a frame's JSON is saved. Its images are already saved."""

    number: int
    folder: Path
    """Where its file names start."""
    captures: list[dict]
    metrics: list[dict]
    fields: dict
    """In SOLO, the frame's other JSON fields."""

    def record(self, labeler):
        """The annotation or metric of a labeler. The second camera's are named like "boxes_0"."""
        annotations = [each for capture in self.captures for each in capture["annotations"]]
        records = annotations + self.metrics
        return next(each for each in records if labeler in (each.get("id"), each.get("metric_definition")))


def save_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".exr":
        OpenEXR.File({"compression": OpenEXR.ZIP_COMPRESSION}, {"RGBA": pixels}).write(str(path))
    else:
        path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(pixels)))


def write_solo(
    root,
    labelers=("boxes", "instance", "info"),
    *,
    sequences=3,
    steps=1,
    first_sequence=0,
    scene=crate_and_cone,
    labels=LABELS,
    joints=JOINTS,
    cameras=("camera",),
    version="1.0.0-preview.1",
    seed=539662031,
    top_files=True,
    edit=None,
):
    """Write a run as Perception 1.0 does, and return `root`.

    `labelers` are keys of ANNOTATION_TYPES and METRIC_TYPES, and become the records' ids. `scene(number)` gives the
    rectangles of frame `number`, which is sequence * steps + step; every camera sees the same ones. A frame's picture
    depends on its number, camera and `seed`. Without `top_files` the run is as if it was killed.
    """
    types = {}
    for number in range(first_sequence * steps, (first_sequence + sequences) * steps):
        sequence, step = divmod(number, steps)
        fields = {"frame": number + 2, "sequence": sequence, "step": step, "timestamp": step / 30}
        frame = Frame(number, root / f"sequence.{sequence}", [], [], fields)
        for index, camera in enumerate(cameras):
            view = View(scene(number), labels, [seed, number, index])
            _add_solo_capture(
                frame, view, camera, {name: f"{name}_{index - 1}" if index else name for name in labelers}
            )
        if edit:
            edit(frame)
        records = [*(each for capture in frame.captures for each in capture["annotations"]), *frame.metrics]
        types |= {each["id"]: each["@type"] for each in records}
        content = frame.fields | {"captures": frame.captures} | ({"metrics": frame.metrics} if frame.metrics else {})
        _save_json(frame.folder / f"step{step}.frame_data.json", content)
    if top_files:
        definitions = [_solo_definition(id_, type_, labels, joints) for id_, type_ in types.items()]
        metrics = [each for each in definitions if each["@type"].endswith("Metric")]
        sensors = [{"@type": UNITY + "RGBCamera", "id": camera, "modality": "camera"} for camera in cameras]
        totals = {"totalFrames": sequences * steps, "totalSequences": first_sequence + sequences}
        _save_json(root / "metadata.json", {"perceptionVersion": version, "scenarioRandomSeed": seed} | totals)
        _save_json(root / "sensor_definitions.json", {"sensorDefinitions": sensors})
        _save_json(root / "metric_definitions.json", {"metricDefinitions": metrics})
        annotations = [each for each in definitions if each not in metrics]
        _save_json(root / "annotation_definitions.json", {"annotationDefinitions": annotations})
    return root


def _add_solo_capture(frame, view, camera, record_ids):
    def image(suffix, pixels):
        name = f"step{frame.fields['step']}.{camera}.{suffix}"
        save_image(frame.folder / name, pixels)
        return {"imageFormat": suffix[-3:].title(), "dimension": [float(WIDTH), float(HEIGHT)], "filename": name}

    annotations = []
    for labeler, id_ in record_ids.items():
        type_name = (ANNOTATION_TYPES | METRIC_TYPES)[labeler]
        record = {"@type": UNITY + type_name, "id": id_, "sensorId": camera, "description": ""}
        if labeler in view.masks:
            record |= image(f"{id_}.png", view.masks[labeler])
        if labeler == "depth":
            metres = view.painted(lambda each: [each.depth, 0, 0, 1], 0, np.float32)
            record |= image(f"{id_}.exr", metres) | {"measurementStrategy": "Depth"}
        elif values := _solo_values(labeler, view):
            record["instances" if labeler in view.masks else "values"] = values
        if labeler == "keypoints":
            record["templateId"] = "corners"
        if labeler in METRIC_TYPES:
            frame.metrics.append(record | {"annotationId": ""})
        else:
            annotations.append(record)
    capture = {"@type": UNITY + "RGBCamera", "id": camera, "description": "", "position": [0.0, 0.0, 0.0]}
    capture |= {"rotation": list(UPRIGHT), "projection": "Perspective", "matrix": list(MATRIX)}
    frame.captures.append(capture | image("png", view.rgb) | {"annotations": annotations})


def _solo_values(labeler, view):
    if labeler == "semantic":
        return [
            {"labelName": name, "pixelValue": class_color(name)} for name in sorted({r.label for r in view.visible})
        ]
    if labeler == "count":
        return [{"labelId": view.labels[name], "labelName": name, "count": n} for name, n in view.counts().items()]
    return [
        {"instanceId": each.instance_id, "labelId": view.labels[each.label]} | _solo_fields(labeler, each, view)
        for each in view.listed
    ]


def _solo_fields(labeler, rectangle, view):
    x, y, width, height = rectangle.box
    name, color = {"labelName": rectangle.label}, {"color": instance_color(rectangle.instance_id)}
    if labeler == "boxes":
        box = view.box(rectangle)
        return name | {"origin": box[:2], "dimension": box[2:]}
    if labeler == "boxes3d":
        size = [width * rectangle.depth / FOCAL_LENGTH, height * rectangle.depth / FOCAL_LENGTH, 0.0]
        centre = rectangle.in_camera(x + width / 2, y + height / 2)
        return name | {"translation": centre, "size": size, "rotation": list(UPRIGHT)}
    if labeler == "keypoints":
        places = (x + 1.5, y + 1.5), (x + width - 1.5, y + 1.5), (x + width // 2 + 0.5, y + height - 1.5)
        return {"pose": "unset", "keypoints": [_joint(n, *place, rectangle, view) for n, place in enumerate(places)]}
    if labeler == "instance":
        return name | color
    return color | {
        "visiblePixels": view.area(rectangle),
        "parentInstanceId": rectangle.parent or -1,
        "childrenInstanceIds": [child.instance_id for child in view.children(rectangle)],
        "labels": [rectangle.label],
    }


def _joint(index, u, v, rectangle, view):
    if not (0 <= u < WIDTH and 0 <= v < HEIGHT):
        return {"index": index, "location": [0.0, 0.0], "cameraCartesianLocation": [0.0, 0.0, 0.0], "state": 0}
    state = 2 if view.ids[int(v), int(u)] == rectangle.instance_id else 1
    return {"index": index, "location": [u, v], "cameraCartesianLocation": rectangle.in_camera(u, v), "state": state}


def _solo_definition(id_, type_, labels, joints):
    definition = {"@type": type_, "id": id_, "description": ""}
    if type_.removeprefix(UNITY) in [ANNOTATION_TYPES[name] for name in ("boxes", "boxes3d", "instance")]:
        definition["spec"] = _spec(labels)
    if type_ == UNITY + ANNOTATION_TYPES["keypoints"]:
        points = [{"label": name, "index": index, "color": [255, 128, 0, 255]} for index, name in enumerate(joints)]
        bones = [{"joint1": index, "joint2": 2, "color": [255, 128, 0, 255]} for index in (0, 1)]
        template = {"templateId": "corners", "templateName": "Corners"}
        definition["template"] = template | {"keypoints": points, "skeleton": bones}
    return definition


def write_legacy(
    root,
    labelers=("boxes", "instance", "info"),
    *,
    sequences=3,
    steps=1,
    scene=crate_and_cone,
    labels=LABELS,
    chunk_size=150,
    iteration_metric=False,
    top_files=True,
    edit=None,
):
    """Write a run as Perception 0.9 does, and return `root`. Its JSON is in `root / "Dataset"`.

    `labelers` are keys of LEGACY_NAMES. Each captures_*.json and metrics_*.json holds `chunk_size` records.
    The other arguments are those of `write_solo`.
    """
    records = {"captures": [], "metrics": []}
    for number in range(sequences * steps):
        sequence, step = divmod(number, steps)
        place = {"sequence_id": f"{sequence * 2654435761 % 2**32:08x}", "step": step}
        frame = Frame(number, root, [], [], {})
        if iteration_metric and step == 0:
            iteration = {"metric_definition": "iteration", "values": [{"iteration": sequence}]}
            frame.metrics.append(place | {"capture_id": None, "annotation_id": None} | iteration)
        _add_legacy_capture(frame, View(scene(number), labels, [number]), labelers, place)
        if edit:
            edit(frame)
        records["captures"] += frame.captures
        records["metrics"] += frame.metrics
    files = {
        f"{what}_{start // chunk_size:03}": {what: listed[start : start + chunk_size]}
        for what, listed in records.items()
        for start in range(0, len(listed), chunk_size)
    }
    if top_files:
        palette = [{"label_name": name, "pixel_value": _rgba(np.divide(class_color(name), 255))} for name in labels]
        definitions = [
            {"id": name, "name": LEGACY_NAMES[name], "spec": palette if name == "semantic" else _spec(labels)}
            for name in labelers
        ]
        metrics = [each for each in definitions if each["id"] in METRIC_TYPES]
        metrics += [{"id": "iteration", "name": "scenario_iteration"}] if iteration_metric else []
        files["metric_definitions"] = {"metric_definitions": metrics}
        files["annotation_definitions"] = {"annotation_definitions": [d for d in definitions if d not in metrics]}
    for name, content in files.items():
        _save_json(root / "Dataset" / f"{name}.json", {"version": "0.0.1"} | content)
    return root


def _add_legacy_capture(frame, view, labelers, place):
    def image(stem, pixels):
        name = f"{stem}_{frame.number + 2}.png"
        save_image(frame.folder / name, pixels)
        return {"filename": name}

    capture_id, annotations = f"capture {frame.number}", []
    stems = {"instance": "InstanceSegmentation/Instance", "semantic": "SemanticSegmentation/segmentation"}
    for labeler in labelers:
        record = {} if labeler == "semantic" else {"values": _legacy_values(labeler, view)}
        if labeler in stems:
            record |= image(stems[labeler], view.masks[labeler])
        if labeler in METRIC_TYPES:
            owners = {"capture_id": capture_id, "annotation_id": None}
            frame.metrics.append(place | owners | {"metric_definition": labeler} | record)
        else:
            annotations.append({"id": labeler, "annotation_definition": labeler} | record)
    pose = {"ego_id": "ego", "translation": [0.0, 0.0, 0.0], "rotation": list(UPRIGHT)}
    sensor = {"sensor_id": "camera", "modality": "camera", "camera_intrinsic": [MATRIX[:3], MATRIX[3:6], MATRIX[6:]]}
    capture = {"id": capture_id, "timestamp": place["step"] / 30, "sensor": sensor | pose, "ego": pose, "format": "PNG"}
    frame.captures.append(place | capture | image("RGB/rgb", view.rgb) | {"annotations": annotations})


def _legacy_values(labeler, view):
    if labeler == "count":
        return [{"label_id": view.labels[name], "label_name": name, "count": n} for name, n in view.counts().items()]
    values = []
    for each in view.listed:
        label_id, color = view.labels[each.label], _rgba(instance_color(each.instance_id))
        box = dict(zip(("x", "y", "width", "height"), view.box(each), strict=True))
        fields = {
            "boxes": {"label_id": label_id, "label_name": each.label} | box,
            "instance": {"color": color},
            "info": {"label_id": label_id, "instance_color": color, "visible_pixels": view.area(each)},
        }
        values.append({"instance_id": each.instance_id} | fields[labeler])
    return values


def _rgba(channels):
    return dict(zip("rgba", channels, strict=True))


def _spec(labels):
    return [{"label_id": label_id, "label_name": name} for name, label_id in labels.items()]


def _save_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=2), encoding="utf-8")
