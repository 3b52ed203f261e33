"""The kernels of `optical_flow` against the ray-caster's scenes, Kubric's own flow and Unity's own frames."""

import importlib
import sys

import cv2
import numpy as np
import pytest
from scenes import written
from stepping import rotation, run, step

import gtpipe

RESULTS = ["flow", "scene_flow", "flow_occluded", "flow_valid"]


@pytest.fixture
def ray_cast(sample, monkeypatch):
    """For a row of the sample and another step: the view, where each pixel's point then is, and that step's view."""
    monkeypatch.syspath_prepend(sample.parent)
    monkeypatch.delitem(sys.modules, "scenes", raising=False)  # the tests have a module of that name
    generate, raycast, scenes = map(importlib.import_module, ["generate", "raycast", "scenes"])

    def cast(row, other_step):
        camera = int(row["sensor"] != "camera")
        now, then = (
            raycast.look(
                scenes.cameras_at(generate.SAMPLE, row["sequence"], at)[camera],
                scenes.bodies_at(generate.SAMPLE, row["sequence"], at),
            )
            for at in (row["step"], other_step)
        )
        world = now.points() @ scenes.rotation_matrix(now.camera.rotation).T + now.camera.position
        for index, (old, new) in enumerate(zip(now.bodies, then.bodies, strict=True)):
            local = (world[now.index == index] - old.position) @ scenes.rotation_matrix(old.rotation)
            world[now.index == index] = local @ scenes.rotation_matrix(new.rotation).T + new.position
        return now, (world - then.camera.position) @ scenes.rotation_matrix(then.camera.rotation), then

    yield cast
    del sys.modules["scenes"]


@pytest.mark.parametrize(("to", "steps"), [("next", 1), ("previous", -1)])
def test_it_gives_the_ray_casters_motion(to, steps, stored, backend, ray_cast):
    """One camera has depth. The other has range, and its principal point is off the centre."""
    rows = run(stored, step("optical_flow", to=to, output="flow"), columns=RESULTS, backend=backend)
    assert len(rows) == 8
    for row in rows:
        valid = row["flow_valid"]
        assert not any(row[name][~valid].any() for name in RESULTS)
        if row["step"] + steps not in (0, 1):
            assert not valid.any()
            continue
        now, ends, then = ray_cast(row, row["step"] + steps)
        # As in Unity, an object that is out of sight has no 3D box.
        is_known = (now.depth > 0) & ~np.isin(now.index, np.flatnonzero(then.visible == 0))
        assert not valid[~is_known].any() and valid[is_known].mean() > 0.998
        places, centres = then.camera.project(ends), np.dstack(np.indices(valid.shape)[::-1]) + 0.5
        assert np.abs(row["flow"] - (places - centres))[valid].max() < 0.005 < 5 < np.abs(row["flow"]).max()
        assert np.abs(row["scene_flow"] - (ends - now.points()))[valid].max() < 1e-4
        is_outside = ((places < 0) | (places >= valid.shape[::-1])).any(axis=2)
        occluded = np.array([then.hides(point * 0.999) for point in ends[valid]]) | is_outside[valid]
        found = row["flow_occluded"][valid]
        assert (found & occluded).sum() / (found | occluded).sum() > 0.85 and (found == occluded).mean() > 0.98


@pytest.mark.parametrize(("to", "name"), [("next", "flow"), ("previous", "backward_flow")])
def test_it_agrees_with_kubrics_own(to, name, real_data, backend):
    scene = real_data / "other" / "kubric_scene"
    rows = run(scene, step("optical_flow", to=to, output="flow"), columns=RESULTS, backend=backend)
    pairs = [(row, own) for row, own in zip(rows, gtpipe.open(scene), strict=True) if row["flow_valid"].any()]
    assert len(pairs) == 5
    for row, own in pairs:
        errors, objects = np.linalg.norm(row["flow"] - own[name].numpy(), axis=2), own["instance"].numpy() > 0
        assert row["flow_valid"][objects].mean() > 0.95 and np.median(np.abs(own[name].numpy())[objects]) > 0.1
        assert np.median(errors[row["flow_valid"]]) < 0.05 and np.median(errors[objects]) < 0.05


def depth_of_boxes(row):
    """Where each pixel's ray enters its object's 3D box. Unity's run has no depth, but its objects are cubes."""
    camera, mask = row["camera"], row["instance"].numpy()
    v, u = np.indices(mask.shape) + 0.5
    rays = np.dstack([(u - camera["cx"]) / camera["fx"], (camera["cy"] - v) / camera["fy"], np.ones_like(u)])
    depth = np.zeros(mask.shape, np.float32)
    for box in row["boxes3d"]:
        own, axes = mask == box["instance_id"], rotation(box["rotation"])
        faces = box["translation"] @ axes + np.outer([-0.5, 0.5], box["size"])
        depth[own] = (faces[:, None] / (rays[own] @ axes)).min(axis=0).max(axis=1)
    return depth


def fetched(image, flow, interpolation):
    places = np.dstack(np.indices(flow.shape[:2])[::-1]) + flow
    return cv2.remap(image.astype(np.float32), places.astype(np.float32), None, interpolation)


def mask_difference(now, then, flow):
    return fetched(then, flow, cv2.INTER_NEAREST) != now


def detail_difference(now, then, flow):
    """Without the shading, which changes as a face turns."""
    now, then = (each - cv2.blur(each.astype(np.float32), (9, 9)) for each in (now, then))
    return np.abs(fetched(then, flow, cv2.INTER_LINEAR) - now)


@pytest.mark.slow
def test_it_carries_unitys_masks_and_images_onto_the_next(real_data, backend, tmp_path):
    frames = [
        {name: row[name] for name in ("run", "sequence", "step", "sensor", "camera", "boxes3d", "instances")}
        | {"rgb": row["rgb"].numpy(), "instance": row["instance"].numpy(), "depth": depth_of_boxes(row)}
        for row in gtpipe.open(real_data / "solo-multistep")
    ]
    labels = {each["label_id"]: each["label"] for each in frames[0]["boxes3d"]}
    rows = run(written(tmp_path / "data", frames, labels), step("optical_flow"), columns=RESULTS, backend=backend)
    for at in 0, 1, 3, 4:
        now, then, row = frames[at], frames[at + 1], rows[at]
        seen = row["flow_valid"] & ~row["flow_occluded"]
        assert seen.sum() > 0.99 * np.count_nonzero(now["depth"]) > 10_000
        masks, images = (
            {share: difference(now[name], then[name], row["flow"] * share)[seen].mean() for share in (0, 0.9, 1, 1.1)}
            for name, difference in (("instance", mask_difference), ("rgb", detail_difference))
        )
        assert masks[1] < 0.003 < 0.02 < masks[0] and images[1] == min(images.values()) < 0.6 * images[0]
