"""Seeded scenes, and each kind of source that the five laws of docs/architecture.md are tested on."""

import os
import random
import tempfile
from pathlib import Path

import numpy as np
from renderer_runs import RENDERERS as RENDERERS  # these readers have their laws in test_laws_renderers.py
from small_runs import (
    ANNOTATION_TYPES,
    FOCAL_LENGTH,
    HEIGHT,
    LABELS,
    LEGACY_NAMES,
    UNITY,
    UPRIGHT,
    WIDTH,
    Rectangle,
    View,
    save_image,
    write_legacy,
    write_solo,
)

import gtpipe

LABELERS = (*ANNOTATION_TYPES, "normal", "info")
_PAIRED = "eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle"
JOINTS = "nose", *(f"{side}_{joint}" for joint in _PAIRED for side in ("left", "right"))
IDS_A_SCENE = 4


def seeded(name):
    """Set GTPIPE_TEST_SEED to search other chains."""
    return random.Random(f"{name}{os.environ.get('GTPIPE_TEST_SEED', '')}")


def scene(number):
    """Three objects apart, each at its own depth. Their ids tell the scene, and only scene 0 has a barrel."""
    rng = random.Random(number)
    names = rng.sample(["crate", "cone", "truck"], 3)
    corners = rng.sample([(8, 4), (34, 4), (8, 26), (34, 26)], 3)
    return [
        Rectangle(
            IDS_A_SCENE * number + index + 1,
            "barrel" if number == index == 0 else name,
            (x + rng.randrange(4), y + rng.randrange(3), rng.randrange(12, 20), rng.randrange(11, 16)),
            depth=2.0 + index,
        )
        for index, (name, (x, y)) in enumerate(zip(names, corners, strict=True))
    ]


def family_scene(number):
    """The same, but the first object is the parent of the second, so its box takes in both."""
    parent, child, other = scene(number)
    return [parent, Rectangle(child.instance_id, child.label, child.box, child.depth, parent.instance_id), other]


def scene_of(instance_id):
    return instance_id // IDS_A_SCENE


def rectangle_of(instance_id):
    return scene(scene_of(instance_id))[instance_id % IDS_A_SCENE - 1]


def solo(root, labelers=LABELERS, *, scene=scene, edit=None, **options):
    """With normals, and with COCO's joints: the left ones at an object's left corner, the right ones at its right."""

    def completed(frame):
        if "keypoints" in labelers:
            for each in frame.record("keypoints")["values"]:
                left, right, foot = each["keypoints"]
                each["keypoints"] = [point | {"index": index} for index, point in enumerate([foot, *[left, right] * 8])]
        if "normal" in labelers:
            name = f"step{frame.fields['step']}.normal.exr"
            view = View(scene(frame.number), LABELS, 0)
            save_image(frame.folder / name, view.painted(lambda _: [0.5, 0.5, 1, 1], 0, np.float32))
            record = {"@type": UNITY + "NormalAnnotation", "id": "normal", "sensorId": "camera", "description": ""}
            image = {"imageFormat": "Exr", "dimension": [float(WIDTH), float(HEIGHT)], "filename": name}
            frame.captures[0]["annotations"].append(record | image)
        if edit:
            edit(frame)

    usual = [each for each in labelers if each != "normal"]
    return write_solo(root, usual, scene=scene, joints=JOINTS, edit=completed, **options)


def legacy(root, labelers=LABELERS, **options):
    return write_legacy(root, [each for each in labelers if each in LEGACY_NAMES], **{"scene": scene} | options)


def dataset(root, labelers=LABELERS, *, to="arrow", **options):
    run = solo(Path(tempfile.mkdtemp(dir=root.parent)) / root.name, labelers, **options)
    return gtpipe.convert(run, root, to=to, split="train=1" if to == "yolo-seg" else None).destination


def npz(root, labelers=LABELERS, **options):
    return dataset(root, labelers, to="npz", **options)


def coco(root, labelers=LABELERS, **options):
    return dataset(root, labelers, to="coco", **options)


def yolo(root, labelers=LABELERS, **options):
    return dataset(root, labelers, to="yolo-seg", **options)


def voc(root, labelers=LABELERS, **options):
    return dataset(root, labelers, to="voc", **options)


def written(root, labelers=LABELERS, *, sequences=3, scene=scene, labels=LABELS):
    """A user's own tensors and records, which no reader has touched."""
    columns = {
        "boxes": ["boxes2d"],
        "instance": ["instance", "instances"],
        "semantic": ["semantic"],
        "depth": ["depth"],
    }
    names = ["rgb", "camera", *(name for labeler in labelers for name in columns.get(labeler, ()))]
    rows = [_row(View(scene(number), labels, [number])) for number in range(sequences)]
    table = {id_: name for name, id_ in labels.items()}
    return gtpipe.write(
        root,
        [{name: row[name] for name in names} for row in rows],
        kinds={name: name for name in names},
        labels={name: table for name in names if name in ("boxes2d", "instances", "semantic")},
    ).destination


def _row(view):
    objects = [
        {"instance_id": each.instance_id, "label_id": view.labels[each.label], "label": each.label}
        for each in view.listed
    ]
    boxes = [dict(zip(("x", "y", "width", "height"), view.box(each), strict=True)) for each in view.listed]
    size = {"width": WIDTH, "height": HEIGHT, "cx": WIDTH / 2, "cy": HEIGHT / 2, "fx": FOCAL_LENGTH, "fy": FOCAL_LENGTH}
    return {
        "rgb": view.rgb[..., :3],
        "camera": size | {"position": [0.0, 0.0, 0.0], "rotation": UPRIGHT, "projection": "perspective"},
        "instance": view.ids,
        "semantic": view.painted(lambda each: view.labels[each.label], 0, np.int32)[..., 0],
        "depth": view.painted(lambda each: each.depth, 0, np.float32)[..., 0],
        "instances": [each | {"visible_pixels": int((view.ids == each["instance_id"]).sum())} for each in objects],
        "boxes2d": [each | box for each, box in zip(objects, boxes, strict=True)],
    }


SOURCES = {write.__name__: write for write in (solo, legacy, dataset, npz, coco, yolo, voc, written)}
"""By the name of the reader that opens them."""


def fresh(folder):
    """A path in `folder` that nothing has yet."""
    return Path(tempfile.mkdtemp(dir=folder)) / "out"


def processed(source, folder, steps, **options):
    """The path of the result."""
    return gtpipe.process(source, fresh(folder), steps, backend="cpu", workers=1, **options).destination
