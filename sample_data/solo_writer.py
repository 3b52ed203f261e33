"""Writes frames and the four top files in the SOLO 1.0 format."""

import colorsys
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import OpenEXR
from numpy.typing import NDArray
from raycast import SKY, View, look, photograph
from scenes import CORNER_NAMES, Body, Floats, Options, bodies_at, cameras_at, label_table, shuffled, stream

Record = dict[str, Any]
Color = tuple[int, int, int, int]

TYPE = "type.unity.com/unity.solo."
STEP_SECONDS = 0.0166
ZERO = (0.0, 0.0, 0.0)
BLACK = (0, 0, 0, 255)
TEMPLATE_ID = "6f1d2c0a-5b7e-4c39-9a48-b0c5c0e7e125"


@dataclass(frozen=True)
class Shot:
    """One camera's part of a frame."""

    view: View
    options: Options
    colors: list[Color]  # of each body in this frame's instance mask
    seen: list[tuple[int, Body]]  # the visible bodies and their indices, in one list's own order
    stem: Path  # of the labeler's image, if it writes one


@dataclass(frozen=True)
class Labeler:
    type: str
    id: str
    description: str
    report: Callable[[Shot], Record]

    @property
    def is_metric(self) -> bool:
        return self.type.endswith("Metric")

    def head(self, camera: int, **owners: str) -> Record:
        name = numbered(self.id, camera)
        return {"@type": TYPE + self.type, "id": name, **owners, "description": self.description}


def sensor_name(options: Options, camera: int) -> str:
    return ("left", "right")[camera] if options.baseline else numbered("camera", camera)


def numbered(name: str, camera: int) -> str:
    """All ids share one namespace, in which a repeat gets _0, _1 and so on."""
    return f"{name}_{camera - 1}" if camera else name


def to_json(value: Any, indent: str = "\n") -> str:
    """JSON as Unity prints it. A list holds objects and is left out if empty; a tuple is always written."""
    if isinstance(value, float):
        return str(np.float32(value)).upper()
    if not isinstance(value, dict | list | tuple | np.ndarray):
        return json.dumps(value)
    inner = indent + "  "
    if isinstance(value, dict):
        fields = sorted(value.items(), key=lambda f: isinstance(f[1], dict) + 2 * isinstance(f[1], list))
        kept = [(key, item) for key, item in fields if not isinstance(item, list) or item]
        parts, (opening, closing) = [f'"{key}": {to_json(item, inner)}' for key, item in kept], "{}"
    else:
        parts, (opening, closing) = [to_json(item, inner) for item in value], "[]"
    return opening + inner + f",{inner}".join(parts) + indent + closing if parts else opening + closing


def write_json(path: Path, record: Record) -> None:
    path.write_bytes(to_json(record).encode())


def write_png(stem: Path, pixels: NDArray[np.uint8]) -> Record:
    path = stem.with_name(stem.name + ".png")
    path.write_bytes(imagecodecs.png_encode(pixels, level=1))  # Unity's level
    return {"imageFormat": "Png", "dimension": np.array(pixels.shape[1::-1], float), "filename": path.name}


def write_exr(stem: Path, values: Floats, alpha: NDArray[np.bool_] | bool) -> Record:
    path = stem.with_name(stem.name + ".exr")
    pixels = np.zeros((*values.shape[:2], 4), np.float32)
    pixels[..., : values.shape[2]] = values + 0.0  # adding zero turns the sky's -0.0 into 0.0
    pixels[..., 3] = alpha
    header = {"compression": OpenEXR.ZIP_COMPRESSION, "type": OpenEXR.scanlineimage}
    OpenEXR.File(header, {"RGBA": pixels}).write(str(path))
    return {"imageFormat": "Exr", "dimension": np.array(pixels.shape[1::-1], float), "filename": path.name}


def write_mask(shot: Shot, colors: list[Color]) -> Record:
    # SKY and GROUND are negative, so they index the two last entries.
    palette = np.array([*colors, BLACK, BLACK], np.uint8).view(np.uint32)
    return write_png(shot.stem, palette[shot.view.index].view(np.uint8))


def slot_color(slot: int) -> Color:
    """Unity's instance palette. Slots count from 1."""
    if slot > 1024:
        r, g, b = (slot - 1024).to_bytes(3, "big")
        return r, g, b, 254
    ring, place = divmod(slot - 1, 64)
    hue = float(np.float32(place) * np.float32((1 + math.sqrt(5)) / 2) % 1)
    r, g, b = (round(255 * c) for c in colorsys.hsv_to_rgb(hue, 1, 1 - ring / 17))
    return r, g, b, 255


def identify(body: Body) -> Record:
    return {"instanceId": body.instance_id, "labelId": body.label.id, "labelName": body.label.name}


def children(shot: Shot, parent: Body) -> list[int]:
    """Their indices. Hidden ones are among them."""
    return [i for i, body in enumerate(shot.view.bodies) if body.parent_id == parent.instance_id]


def family(shot: Shot, index: int) -> list[int]:
    """A body and its descendants."""
    return [index, *(i for child in children(shot, shot.view.bodies[index]) for i in family(shot, child))]


def boxes2d(shot: Shot) -> Record:
    """Every child is set to "add to parent", so a parent's box takes in the visible pixels of its descendants."""
    values = []
    for index, body in shot.seen:
        extents = shot.view.extent[[i for i in family(shot, index) if shot.view.visible[i]]].astype(float)
        start, end = extents[:, :2].min(axis=0), extents[:, 2:].max(axis=0)
        values.append(identify(body) | {"origin": start, "dimension": end - start})
    return {"values": values}


def boxes3d(shot: Shot) -> Record:
    values = []
    for _, body in shot.seen:
        centre, rotation = shot.view.camera.pose_of(body)
        pose = {"translation": centre, "size": body.size, "rotation": rotation}
        values.append(identify(body) | pose | {"velocity": ZERO, "acceleration": ZERO})
    return {"values": values}


def instance(shot: Shot) -> Record:
    instances = [identify(body) | {"color": shot.colors[i]} for i, body in shot.seen]
    return write_mask(shot, shot.colors) | {"instances": instances}


def semantic(shot: Shot) -> Record:
    labels = dict.fromkeys(body.label for _, body in shot.seen)
    instances = [{"labelName": label.name, "pixelValue": (*label.color, 255)} for label in labels]
    return write_mask(shot, [(*body.label.color, 255) for body in shot.view.bodies]) | {"instances": instances}


def keypoints(shot: Shot) -> Record:
    camera = shot.view.camera
    size = np.array([camera.width, camera.height])

    def joint(index: int, point: Floats) -> Record:
        location = camera.project(point)
        if ((location >= 0) & (location < size)).all():
            location, state = np.minimum(location, size - 0.001), 1 if shot.view.hides(point) else 2
        else:
            location, point, state = np.zeros(2), np.zeros(3), 0
        return {"index": index, "location": location, "cameraCartesianLocation": point, "state": state}

    values = [
        {
            "instanceId": body.instance_id,
            "labelId": body.label.id,
            "pose": "unset",
            "keypoints": [joint(*corner) for corner in enumerate(shot.view.corners[i])],
        }
        for i, body in shot.seen
        if not body.label.sphere
    ]
    return {"templateId": TEMPLATE_ID, "values": values}


def keypoint_template() -> Record:
    joints = [
        {
            "label": name,
            "index": index,
            "color": (255, 128, 0, 255) if name.startswith("left") else (0, 128, 255, 255),
        }
        for index, name in enumerate(CORNER_NAMES)
    ]
    edges = [(a, a | bit) for a in range(8) for bit in (1, 2, 4) if not a & bit]
    skeleton = [{"joint1": a, "joint2": b, "color": (255, 255, 255, 255)} for a, b in edges]
    return {
        "templateId": TEMPLATE_ID,
        "templateName": "BoxCorners",
        "keypoints": joints,
        "skeleton": skeleton,
    }


def depth(shot: Shot) -> Record:
    view = shot.view
    values = view.range() if view.camera.measures_range else view.depth
    strategy = "Range" if view.camera.measures_range else "Depth"
    return {"measurementStrategy": strategy} | write_exr(shot.stem, values[..., None], view.index != SKY)


def normal(shot: Shot) -> Record:
    view = shot.view
    # Unity multiplies a normal by the object's scale and does not normalise it again.
    lengths = np.array([*(body.scale for body in view.bodies), 1.0, 1.0])[view.index, None]
    encoded = (view.normals() * lengths * (1, 1, -1) + 1) / 2
    return write_exr(shot.stem, encoded * (view.index != SKY)[..., None], True)


def position(shot: Shot) -> Record:
    return write_exr(shot.stem, shot.view.points(), shot.view.index != SKY)


def object_count(shot: Shot) -> Record:
    seen = [body.label for _, body in shot.seen]
    labels = label_table(shot.options)
    return {"values": [{"labelId": x.id, "labelName": x.name, "count": seen.count(x)} for x in labels]}


def object_info(shot: Shot) -> Record:
    values = [
        {
            "labelId": body.label.id,
            "instanceId": body.instance_id,
            "color": shot.colors[i],
            "visiblePixels": int(shot.view.visible[i]),
            "parentInstanceId": body.parent_id or -1,
            "childrenInstanceIds": tuple(shot.view.bodies[child].instance_id for child in children(shot, body)),
            "labels": (body.label.name,),
        }
        for i, body in shot.seen
    ]
    return {"values": values}


def occlusion(shot: Shot) -> Record:
    view = shot.view
    values = [
        {
            "instanceId": body.instance_id,
            "percentVisible": view.visible[i] / view.whole[i],
            "percentInFrame": view.in_frame[i] / view.whole[i],
            "visibilityInFrame": view.visible[i] / view.in_frame[i],
        }
        for i, body in shot.seen
    ]
    return {"values": values}


def metadata(shot: Shot) -> Record:
    instances = [
        {
            "instanceId": str(body.instance_id),
            "gameObjectName": {"name": f"{body.label.name}(Clone)"},
            "transformRecord": {"position": body.position, "rotationQuaternion": body.rotation},
        }
        for _, body in shot.seen
    ]
    light = {"Color": (255, 255, 255, 255), "Intensity": 1.0}
    return {"values": [{"SceneLight-Sun": light, "instances": instances}]}


LABELERS = {
    "boxes2d": Labeler("BoundingBox2DAnnotation", "bounding box", "Boxes of the visible pixels.", boxes2d),
    "boxes3d": Labeler("BoundingBox3DAnnotation", "bounding box 3D", "Boxes in the camera frame.", boxes3d),
    "instance": Labeler("InstanceSegmentationAnnotation", "instance segmentation", "Object mask.", instance),
    "semantic": Labeler("SemanticSegmentationAnnotation", "semantic segmentation", "Label mask.", semantic),
    "keypoints": Labeler("KeypointAnnotation", "keypoints", "The corners of each box.", keypoints),
    "depth": Labeler("DepthAnnotation", "Depth", "Depth in metres.", depth),
    "normal": Labeler("NormalAnnotation", "Normal", "Normals in the camera frame.", normal),
    "position": Labeler("PixelPositionAnnotation", "PixelPosition", "Points in the camera frame.", position),
    "count": Labeler("ObjectCountMetric", "ObjectCount", "Visible objects per label.", object_count),
    "info": Labeler("RenderedObjectInfoMetric", "RenderedObjectInfo", "Pixels per object.", object_info),
    "occlusion": Labeler("OcclusionMetric", "Occlusion", "How much of each object shows.", occlusion),
    "metadata": Labeler("GenericMetric", "metadata", "Names, world poses and the light.", metadata),
}
SCENARIO_METRICS = {"scenario_iteration": "The scenario's iteration.", "random-seed": "The scenario's seed."}


def scenario_head(name: str, **owners: str) -> Record:
    return {"@type": TYPE + "GenericMetric", "id": name, **owners, "description": SCENARIO_METRICS[name]}


def write_frame(out: Path, options: Options, sequence: int, step: int) -> None:
    folder = out / f"sequence.{sequence}"
    folder.mkdir(exist_ok=True)
    frame = 2 + sequence * (options.steps + 1) + step  # the engine's counter starts late and has gaps
    bodies = bodies_at(options, sequence, step)
    slots = shuffled(range(1, len(bodies) + 1), stream(options.seed, "slots", frame))
    colors = [slot_color(slot) for slot in slots]
    captures, metrics = [], []
    if step == 0:
        for name, value in zip(SCENARIO_METRICS, (sequence, options.seed), strict=True):
            metrics.append(scenario_head(name, sensorId="", annotationId="") | {"value": value})

    for number, camera in enumerate(cameras_at(options, sequence, step)):
        sensor, view, annotations = sensor_name(options, number), look(camera, bodies), []
        seen = [(i, body) for i, body in enumerate(bodies) if view.visible[i]]
        for key in options.annotations:
            labeler = LABELERS[key]
            order = shuffled(seen, stream(options.seed, key, frame, number))
            stem = folder / f"step{step}.{sensor}.{numbered(labeler.id, number)}"
            report = labeler.report(Shot(view, options, colors, order, stem))
            if labeler.is_metric:
                metrics.append(labeler.head(number, sensorId=sensor, annotationId="") | report)
            else:
                annotations.append(labeler.head(number, sensorId=sensor) | report)
        picture = write_png(folder / f"step{step}.{sensor}", photograph(view, options.like_groceries))
        captures.append(
            {
                "@type": TYPE + "RGBCamera",
                "id": sensor,
                "description": "",
                "position": camera.position,
                "rotation": camera.rotation,
                "velocity": ZERO,
                "acceleration": ZERO,
                **{key: picture[key] for key in ("filename", "imageFormat", "dimension")},
                "projection": "Perspective",
                "matrix": tuple(camera.matrix),
                "annotations": shuffled(annotations, stream(options.seed, "annotations", frame, number)),
            }
        )

    record = {"frame": frame, "sequence": sequence, "step": step, "timestamp": step * STEP_SECONDS}
    metrics = shuffled(metrics, stream(options.seed, "metrics", frame))
    write_json(folder / f"step{step}.frame_data.json", record | {"captures": captures, "metrics": metrics})


def write_top_files(out: Path, options: Options) -> None:
    spec = [{"label_id": label.id, "label_name": label.name} for label in label_table(options)]
    extras: dict[str, Record] = {key: {"spec": spec} for key in ("boxes2d", "boxes3d", "instance")}
    extras["keypoints"] = {"template": keypoint_template()}
    sensors, annotations, metrics = [], [], [scenario_head(name) for name in SCENARIO_METRICS]
    for number in range(options.cameras):
        sensors.append(
            {
                "@type": TYPE + "RGBCamera",
                "id": sensor_name(options, number),
                "modality": "camera",
                "description": "",
                "firstCaptureFrame": 0.0,
                "captureTriggerMode": "Scheduled",
                "simulationDeltaTime": STEP_SECONDS,
                "framesBetweenCaptures": 0,
                "manualSensorsAffectTiming": False,
            }
        )
        for key in options.annotations:
            labeler = LABELERS[key]
            (metrics if labeler.is_metric else annotations).append(labeler.head(number) | extras.get(key, {}))

    write_json(out / "sensor_definitions.json", {"sensorDefinitions": sensors})
    write_json(out / "annotation_definitions.json", {"annotationDefinitions": annotations})
    write_json(out / "metric_definitions.json", {"metricDefinitions": metrics})
    summary = {
        "unityVersion": "2021.3.11f1",
        "perceptionVersion": "1.0.0-preview.1",
        "renderPipeline": "HDRP",
        "simulationStartTime": "1/1/2023 12:00:00 PM",
        "scenarioRandomSeed": options.seed,
        "scenarioActiveRandomizers": (),
        "generatedBy": "gtpipe's sample_data/generate.py, not Unity",
        "totalFrames": options.sequences * options.steps,
        "totalSequences": options.sequences,
        "sensors": tuple(sensor["id"] for sensor in sensors),
        "metricCollectors": tuple(metric["id"] for metric in metrics),
        "simulationEndTime": "1/1/2023 12:00:01 PM",
        "annotators": [{"name": entry["id"], "type": entry["@type"]} for entry in annotations],
    }
    write_json(out / "metadata.json", summary)
