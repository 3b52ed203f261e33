"""Running steps, and geometry to hold their results against. The geometry uses nothing of gtpipe."""

import json
import shutil

import cv2
import numpy as np

import gtpipe

SIGNS = {"unity": np.array([1, -1, 1]), "opencv": np.array([1, 1, 1]), "opengl": np.array([1, -1, -1])}


def step(use, **settings):
    return {"use": use, **settings}


def run(source, *steps, columns=None, size=4, **options):
    """The rows after the steps, with NumPy arrays for tensors and None for nulls."""
    rows, options = [], {"epoch": 0, "missing": "zeros", "split": "all", **options}
    for batch in gtpipe.batches(source, list(steps), size, columns=columns, **options):
        values = {name: batch[name] for name in batch}
        values = {name: each.numpy() if hasattr(each, "numpy") else each for name, each in values.items()}
        for row in range(batch.size):
            rows.append({name: each[row] if batch.present(name)[row] else None for name, each in values.items()})
    return rows


def by_id(objects):
    return {each["instance_id"]: each for each in objects}


def rotation(quaternion):
    *axis, w = np.array(quaternion) / np.linalg.norm(quaternion)
    sine = np.linalg.norm(axis)
    return cv2.Rodrigues(np.array(axis) * (2 * np.arctan2(sine, w) / sine if sine else 0))[0]


def unprojected(row, axes="unity"):
    """Each pixel's point in the camera's frame, from depth or else from range."""
    camera, is_planar = row["camera"], row.get("depth") is not None
    values = row["depth" if is_planar else "range"].astype(float)
    v, u = np.indices(values.shape) + 0.5
    rays = np.dstack([(u - camera["cx"]) / camera["fx"], (v - camera["cy"]) / camera["fy"], np.ones_like(u)])
    return rays * (values if is_planar else values / np.linalg.norm(rays, axis=2))[..., None] * SIGNS[axes]


def projected(points, camera, axes="unity"):
    x, y, z = (np.array(points) * SIGNS[axes]).T
    return np.stack([camera["cx"] + camera["fx"] * x / z, camera["cy"] + camera["fy"] * y / z], axis=-1)


def projected_by_opencv(points, camera, axes="unity"):
    """As `projected`, for any lens. OpenCV has the first pixel's centre at 0."""
    points = (np.array(points, float) * SIGNS[axes]).reshape(-1, 1, 3)
    matrix = np.array([[camera["fx"], 0, camera["cx"] - 0.5], [0, camera["fy"], camera["cy"] - 0.5], [0, 0, 1]])
    project = cv2.fisheye.projectPoints if camera["projection"] == "opencv_fisheye" else cv2.projectPoints
    places, _ = project(points, np.zeros(3), np.zeros(3), matrix, np.array(camera["distortion"] or [0.0] * 4))
    return places.reshape(-1, 2) + 0.5


def distances_outside(row, points):
    """For each pixel of an object: how far its point lies outside that object's 3D box, and its depth."""
    distances, depths = [np.empty(0)], [np.empty(0)]
    for box in row["boxes3d"]:
        own = points[row["instance"] == box["instance_id"]]
        local = (own - box["translation"]) @ rotation(box["rotation"])
        distances.append(np.linalg.norm(np.maximum(np.abs(local) - np.abs(box["size"]) / 2, 0), axis=1))
        depths.append(np.abs(own[:, 2]))
    return np.concatenate(distances), np.concatenate(depths)


def edited(sample, folder, change):
    """A copy of a SOLO folder, after `change(capture)` on each capture's JSON."""
    shutil.copytree(sample, folder)
    for file in folder.glob("sequence.*/*.frame_data.json"):
        frame = json.loads(file.read_text())
        for capture in frame["captures"]:
            change(capture)
        file.write_text(json.dumps(frame))
    return folder
