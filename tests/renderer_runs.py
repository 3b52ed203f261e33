"""Tiny runs of Replicator, BlenderProc, BOP and Kubric, each in its own conventions. Nothing here imports gtpipe.

They show the rectangles of `small_runs`, which move by MOTION in each step. The camera stands at POSITION in a
right-handed world with z up, and looks along +y.
"""

import dataclasses
import json

import imagecodecs
import numpy as np
import pytest
from PIL import Image
from small_runs import (
    FOCAL_LENGTH,
    HEIGHT,
    LABELS,
    WIDTH,
    View,
    class_color,
    crate_and_cone,
    instance_color,
    save_image,
)

MOTION = 3, 2
POSITION = np.array([1.0, -2.0, 0.5])
NEAR = 0.25
OPENGL_TO_WORLD = np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]])
OPENCV_TO_WORLD = np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]])
OPENCV_K = [FOCAL_LENGTH, 0, WIDTH / 2 - 0.5, 0, FOCAL_LENGTH, HEIGHT / 2 - 0.5, 0, 0, 1]
_Y, _X = (np.indices((HEIGHT, WIDTH)) + 0.5 - np.reshape([HEIGHT / 2, WIDTH / 2], (2, 1, 1))) / FOCAL_LENGTH
RAY_LENGTHS = np.sqrt(1 + _X**2 + _Y**2)


def save_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def edit_json(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    save_json(path, content)


def view_of(scene, sequence, step):
    moved = [
        dataclasses.replace(each, box=tuple(np.add(each.box, [step * MOTION[0], step * MOTION[1], 0, 0]).tolist()))
        for each in scene(sequence)
    ]
    return View(moved, LABELS, [sequence, step])


def _layer(view, value_of, background, dtype=np.float32):
    return view.painted(value_of, background, dtype)[..., 0]


def _depth(view, background):
    return _layer(view, lambda each: each.depth, background)


def _in_world(rectangle):
    """The centre and the size of its box."""
    x, y, width, height = rectangle.box
    right, up, forward = rectangle.in_camera(x + width / 2, y + height / 2)
    return POSITION + np.array([right, forward, up]), np.array([width, 0, height]) * rectangle.depth / FOCAL_LENGTH


def replicator(root, *, sequences=3, steps=1, scene=crate_and_cone, name="{annotator}{part}_{number}", unit=0.01):
    """With a timed trigger, in a stage of centimetres. Each file lists and numbers things in an order of its own."""
    view_transform = np.eye(4)
    view_transform[:3, :3], view_transform[3, :3] = OPENGL_TO_WORLD, -POSITION @ OPENGL_TO_WORLD / unit
    projection = np.diag([2 * FOCAL_LENGTH / WIDTH, 2 * FOCAL_LENGTH / HEIGHT, 0, 0])
    projection[2, 3], projection[3, 2] = -1, NEAR / unit
    camera = {"cameraModel": "pinhole", "cameraApertureOffset": [0, 0], "cameraNearFar": [NEAR / unit, 1e6]}
    camera |= {"cameraProjection": projection.ravel().tolist(), "cameraViewTransform": view_transform.ravel().tolist()}
    camera |= {"metersPerSceneUnit": unit, "renderProductResolution": [WIDTH, HEIGHT]}
    for sequence, step in np.ndindex(sequences, steps):

        def path(annotator, part, suffix, number=f"{sequence}_{step:04}"):
            file = root / (name.format(annotator=annotator, part=part, number=number) + suffix)
            file.parent.mkdir(parents=True, exist_ok=True)
            return file

        _write_replicator_frame(path, view_of(scene, sequence, step), unit)
        save_json(path("camera_params", "", ".json"), camera)
    return root


def prim_path(rectangle):
    return f"/World/{f'object_{rectangle.parent}/' if rectangle.parent else ''}object_{rectangle.instance_id}"


def _write_replicator_frame(path, view, unit):
    save_image(path("rgb", "", ".png"), view.rgb)
    np.save(path("distance_to_camera", "", ".npy"), ((_depth(view, np.inf) - NEAR) * RAY_LENGTHS).astype(np.float32))
    save_image(path("normals", "", ".png"), view.painted(lambda _: [127, 0, 127, 255], [127, 127, 127, 255]))
    nothing = {"(0, 0, 0, 0)": {"class": "BACKGROUND"}, "(0, 0, 0, 255)": {"class": "UNLABELLED"}}
    for annotator, part, color_of in (
        ("semantic_segmentation", "_labels", lambda each: class_color(each.label)),
        ("instance_segmentation", "_semantics_mapping", lambda each: instance_color(each.instance_id)),
    ):
        pixels = view.painted(color_of, 0)
        pixels[-1, :, 3] = 255
        save_image(path(annotator, "", ".png"), pixels)
        classes = {str(tuple(color_of(each))): {"class": each.label} for each in view.visible}
        save_json(path(annotator, part, ".json"), nothing | classes)
    prims = {str(tuple(instance_color(each.instance_id))): prim_path(each) for each in view.visible}
    save_json(path("instance_segmentation", "_mapping", ".json"), {"(0, 0, 0, 0)": "BACKGROUND"} | prims)

    def flat(each):
        x, y, width, height = view.box(each)
        return x, y, x + width - 1, y + height - 1

    def solid(each):
        """Its origin is a corner, and its own lengths are halved by a scale."""
        centre, size = (part / unit for part in _in_world(each))
        transform = np.diag([2.0, 2, 2, 1])
        transform[3, :3] = centre - size / 2
        return 0, 0, 0, *size / 2, transform

    flat_type = [(key, "<i4") for key in ("x_min", "y_min", "x_max", "y_max")]
    solid_type = [*((f"{axis}_{end}", "<f4") for end in ("min", "max") for axis in "xyz"), ("transform", "<f4", (4, 4))]
    for annotator, listed, fields_of, dtype in (
        ("bounding_box_2d_tight", view.visible, flat, flat_type),
        ("bounding_box_3d", view.rectangles[::-1], solid, solid_type),
    ):
        names = list(dict.fromkeys(each.label for each in listed))
        rows = [(names.index(each.label), *fields_of(each), 0.25) for each in listed]
        np.save(path(annotator, "", ".npy"), np.array(rows, [("semanticId", "<u4"), *dtype, ("occlusionRatio", "<f4")]))
        save_json(path(annotator, "_labels", ".json"), {at: {"class": name} for at, name in enumerate(names)})
        save_json(path(annotator, "_prim_paths", ".json"), list(map(prim_path, listed)))


def blenderproc(root, *, sequences=3, steps=1, scene=crate_and_cone, edit=None):
    """A numbered folder for each sequence. `edit` may change a frame's dict of arrays."""
    h5py = pytest.importorskip("h5py")
    for sequence, step in np.ndindex(sequences, steps):
        view = view_of(scene, sequence, step)
        records = [{"idx": each.instance_id, "category_id": LABELS[each.label]} for each in view.visible]
        motion = view.painted(lambda _: [*MOTION, 0, 0], 0, np.float32)[..., :2]
        arrays = {
            "colors": view.rgb[..., :3],
            "depth": _depth(view, 1e10),
            "normals": view.painted(lambda _: [0.5, 0.5, 1, 0], 0.5, np.float32)[..., :3],
            "instance_segmaps": view.ids.astype(np.int64),
            "category_id_segmaps": _layer(view, lambda each: LABELS[each.label], 0, np.int64),
            "instance_attribute_maps": np.bytes_(json.dumps([{"idx": 0, "category_id": 0}, *records])),
            "forward_flow": motion * (step < steps - 1),
            "backward_flow": -motion * (step > 0),
            "cam_K": np.reshape(OPENCV_K, (3, 3)),
            "cam2world": np.block([[OPENGL_TO_WORLD, POSITION[:, None]], [np.zeros(3), 1]]),
            "blender_proc_version": np.bytes_("2.8.0"),
        }
        if edit:
            edit(arrays)
        (root / str(sequence)).mkdir(parents=True, exist_ok=True)
        with h5py.File(root / f"{sequence}/{step}.hdf5", "w") as file:
            file.update(arrays)
    return root


def bop(root, *, sequences=3, steps=1, scene=crate_and_cone, suffix="", unit=1):
    """A split's folder, with the models in it. A model is 3 m wide and high, and its origin is off its centre."""
    model = {"min_x": -1400, "min_y": 95, "min_z": -1600, "size_x": 3000, "size_y": 10, "size_z": 3000}
    save_json(root / "models/models_info.json", dict.fromkeys(LABELS.values(), model))
    to_camera, millimetres = OPENCV_TO_WORLD.T, 1000 / unit
    camera = {"cam_K": OPENCV_K, "depth_scale": 0.5, "cam_R_w2c": to_camera.ravel().tolist()}
    camera["cam_t_w2c"] = (to_camera @ -POSITION * millimetres).tolist()
    for sequence in range(sequences):
        folder, truths, infos = root / f"{sequence:06}", {}, {}
        for step in range(steps):
            view = view_of(scene, sequence, step)
            save_image(folder / f"rgb{suffix}/{step:06}.png", view.rgb[..., :3])
            levels = _layer(view, lambda each: each.depth * 2000, 65535, np.uint16)
            save_image(folder / f"depth{suffix}/{step:06}.png", levels)
            truths[step], infos[step] = [], []
            for index, each in enumerate(view.rectangles):
                mask = (view.ids == each.instance_id) * np.uint8(255)
                save_image(folder / f"mask_visib{suffix}/{step:06}_{index:06}.png", mask)
                origin = to_camera @ (_in_world(each)[0] - [0.1, 0.1, -0.1] - POSITION) * millimetres
                pose = {"cam_R_m2c": to_camera.ravel().tolist(), "cam_t_m2c": origin.tolist()}
                truths[step].append({"obj_id": LABELS[each.label]} | pose)
                box = np.subtract(view.box(each), [0, 0, 1, 1]).tolist() if mask.any() else [-1] * 4
                infos[step].append({"bbox_visib": box, "px_count_visib": view.area(each)})
        save_json(folder / f"scene_camera{suffix}.json", dict.fromkeys(range(steps), camera))
        save_json(folder / f"scene_gt{suffix}.json", truths)
        save_json(folder / f"scene_gt_info{suffix}.json", infos)
    return root


def kubric(root, *, sequences=3, steps=1, scene=crate_and_cone, renumbered=True):
    """A numbered folder for each sequence. Unless the masks are `renumbered`, they have the scene's own ids."""
    signs = np.array([[x, y, z] for x in (-1, 1) for y in (-1, 1) for z in (-1, 1)])
    for sequence in range(sequences):
        folder, views = root / str(sequence), [view_of(scene, sequence, step) for step in range(steps)]
        instances = []
        for states in zip(*(view.rectangles for view in views), strict=True):
            seen = {step: view.box(states[step]) for step, view in enumerate(views) if view.area(states[step])}
            instances.append(
                {
                    "category": states[0].label,
                    "visibility": [view.area(each) for view, each in zip(views, states, strict=True)],
                    "bbox_frames": list(seen),
                    "bboxes": [
                        [y / HEIGHT, x / WIDTH, (y + h) / HEIGHT, (x + w) / WIDTH] for x, y, w, h in seen.values()
                    ],
                    "bboxes_3d": [(centre + signs * size / 2).tolist() for centre, size in map(_in_world, states)],
                }
            )
        camera = {"K": [[FOCAL_LENGTH / WIDTH, 0, -0.5], [0, -FOCAL_LENGTH / HEIGHT, -0.5], [0, 0, -1]]}
        camera |= {"positions": [POSITION.tolist()] * steps, "quaternions": [[0.5**0.5, 0.5**0.5, 0, 0]] * steps}
        about = {"resolution": [WIDTH, HEIGHT]}
        save_json(folder / "metadata.json", {"metadata": about, "camera": camera, "instances": instances})
        # A level is a thousandth of a pixel.
        ranges = {name: {"min": -10, "max": 55.535} for name in ("forward_flow", "backward_flow")}
        save_json(folder / "data_ranges.json", ranges)
        for step, view in enumerate(views):
            _write_kubric_frame(folder, step, view, renumbered)
    return root


def _write_kubric_frame(folder, step, view, renumbered):
    save_image(folder / f"rgba_{step:05}.png", view.rgb)
    distances = (_depth(view, 1e10) * RAY_LENGTHS).astype(np.float32)
    (folder / f"depth_{step:05}.tiff").write_bytes(imagecodecs.tiff_encode(distances))
    ids = _layer(view, lambda each: view.rectangles.index(each) + 1 if renumbered else each.instance_id, 0, np.uint8)
    mask = Image.fromarray(np.ascontiguousarray(ids))
    mask.putpalette(bytes(range(255, -1, -1)) * 3)
    mask.save(folder / f"segmentation_{step:05}.png")
    normals = view.painted(lambda _: [32767, 0, 32767, 0], 32767, np.uint16)
    save_image(folder / f"normal_{step:05}.png", normals[..., :3])
    motion = view.painted(lambda _: [10_000 + 1000 * MOTION[1], 10_000 + 1000 * MOTION[0], 0, 0], 10_000, np.uint16)
    for name in ("forward_flow", "backward_flow"):
        save_image(folder / f"{name}_{step:05}.png", motion[..., :3])


RENDERERS = {write.__name__: write for write in (replicator, blenderproc, bop, kubric)}
"""By the name of the reader that opens them."""
