"""What holds for all steps, and for the ready pipelines."""

import random
from pathlib import Path

import numpy as np
import pytest
from law_backend import use_references
from law_steps import PHOTOS, busy
from nvrtc_device import NvrtcDevice
from stepping import run, step

import gtpipe
from gtpipe.errors import PipelineError
from gtpipe.pipelines.backends.cpu import CPUBackend
from gtpipe.pipelines.loader import batches as batches_module
from gtpipe.pipelines.runtime.runner import Runner
from gtpipe.pipelines.steps import STEPS

ROOT = Path(__file__).resolve().parents[3]
SIZE = {"width": 60, "height": 50}
NOT_JOINED = ["camera", "boxes3d", "normal", "position", "range", "semantic"]
CHAINS = {
    "windows": [
        step("pad", left=5),
        step("crop", width=180, height=140),
        step("center_crop", width=170, height=130),
        step("random_crop", width=150, height=120),
        step("rotate90"),
        step("random_flip"),
        step("random_resized_crop", **SIZE, antialias=True),
    ],
    "rotations": [
        step("flip"),
        step("affine", angle=10),
        step("one_of", steps=[step("random_affine", angle=20, probability=0.8), step("rotate90", turns=2)]),
        step("letterbox", **SIZE),
    ],
    "cameras": [step("level_camera"), step("to_camera", distortion=[-0.2, 0.05, 0.01, 0, 0], mask_fill=-1)],
    "objects": [step("filter_frames", sensors="camera"), step("crop_objects", **SIZE, alone=True), step("noise")],
    "3d": [
        step("axes", to="opencv"),
        *map(step, ["planar_depth", "range", "normals", "points", "disparity", "project_boxes3d"]),
        step("normals_from_depth", output="made"),
    ],
    "labels": [
        step("resize", **SIZE),
        step("remap_labels", drop="ball", renumber_from=1),
        step("filter_objects", min_pixels=20, pixels="ignore"),
        *map(step, ["boxes_from_mask", "semantic_from_instance", "one_hot", "keypoint_heatmaps"]),
        step("instance_masks", count=16),
        step("rename", input="masks", output="planes"),
        step("drop", input="normal"),
    ],
    "appearance": [
        step("crop", width=98, height=77),
        step("pad", left=3),
        *(
            step(name, input="rgb", output=name, probability=0.8, **({"visibility": 40} if name == "fog" else {}))
            for name in ("fog", "gamma", "defocus", "motion_blur", "jpeg")
        ),
        step("random_erasing", input="rgb"),
    ],
    "mosaic": [step("drop", input=NOT_JOINED), step("mosaic", **SIZE)],
    "pasting": [step("drop", input=NOT_JOINED), step("background", **PHOTOS), step("copy_paste")],
    "photometric": [
        step("color_jitter", brightness=0.3, contrast=0.3, saturation=0.3, hue=0.1),
        step("gaussian_blur", sigma=[0.3, 1], probability=0.7),
        step("grayscale", probability=0.3),
        step("depth_noise", dropout=0.01),
        step("colorize", input="depth"),
        step("normalize", output="image"),
        step("cast", input="semantic", to="byte"),
    ],
    "models": busy(random.Random(0), ["model", "detections"]),
}
# Any other step is a chain of its own, with the laws' settings. `coco_keypoints` needs people, and has no kernel.
COVERED = {"coco_keypoints", "random_affine", *(each["use"] for chain in CHAINS.values() for each in chain)}
CHAINS |= {name: busy(random.Random(0), [name]) for name in STEPS if name not in COVERED}
# Its kernels take 15 s to compile.
NAMES = [pytest.param(name, marks=[pytest.mark.slow] * (name == "appearance")) for name in CHAINS]


def assert_same(rows, expected, tolerance):
    assert len(rows) == len(expected) > 0
    for row, wanted in zip(rows, expected, strict=True):
        for name, value in wanted.items():
            if isinstance(value, np.ndarray):
                allowed = tolerance * (value.dtype.kind == "f")
                np.testing.assert_allclose(row[name], value, atol=allowed, rtol=allowed, err_msg=name)
            else:
                assert row[name] == value, name


@pytest.mark.parametrize("name", NAMES)
def test_results_depend_on_neither_backend_nor_batch_size_nor_workers_nor_sink(stored, backend, name, tmp_path):
    expected = run(stored, *CHAINS[name], size=8, workers=1, seed=3)
    rows = run(stored, *CHAINS[name], size=3, workers=3, seed=3, backend=backend)
    assert_same(rows, expected, 1e-5 * (backend == "gpu"))
    gtpipe.process(stored, tmp_path / "out", CHAINS[name], backend=backend, seed=3)
    assert_same(run(tmp_path / "out"), rows, 0)


@pytest.mark.slow
def test_the_kernels_of_blurs_and_jpeg_agree_with_their_references(stored, backend, monkeypatch, tmp_path):
    rows = run(stored, *CHAINS["appearance"], backend=backend)
    use_references(monkeypatch)
    expected = gtpipe.process(stored, tmp_path / "out", CHAINS["appearance"], backend="cpu", workers=1).destination
    for row, wanted in zip(rows, gtpipe.open(expected), strict=True):
        for name in ("rgb", "fog", "gamma", "defocus", "motion_blur", "jpeg"):
            errors = np.abs(row[name].astype(int) - wanted[name].numpy())
            assert errors.mean() < 0.02 and (errors.max() <= 1 or name == "jpeg"), name


@pytest.mark.parametrize("name", NAMES)
def test_groups_that_are_read_together_give_the_same(stored, backend, name, monkeypatch):
    expected = run(stored, *CHAINS[name], size=8, seed=3, shuffle=True, backend=backend)
    monkeypatch.setattr(batches_module.Batches, "_group_size", property(lambda _: 3, lambda *_: None), raising=False)
    monkeypatch.setattr(Runner, "bundles", lambda _, groups: [list(groups)])
    assert_same(run(stored, *CHAINS[name], size=3, seed=3, shuffle=True, backend=backend), expected, 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_the_cuda_kernels_compile(stored, name, monkeypatch):
    device = NvrtcDevice()
    monkeypatch.setattr(batches_module, "_cpu_backend", lambda: CPUBackend(device))
    run(gtpipe.open(stored)[:1], *CHAINS[name], size=32, workers=1)
    assert len(device.sources) > 3


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ([step("drop", input=["depth", "range"]), step("points")], "DepthLabeler"),
        ([step("drop", input="semantic"), step("one_hot")], "the step 'semantic_from_instance'"),
        ([step("drop", input="boxes2d"), step("crop_objects", **SIZE)], "the step 'boxes_from_mask'"),
        ([step("drop", input="occlusion"), step("filter_objects", min_visibility=0.5)], "OcclusionLabeler"),
        ([step("crop", **SIZE), step("filter_objects", min_visibility=0.5)], "Move this step before it"),
        ([step("crop", x=150, **SIZE)], "outside the frame of 192x144"),
        ([step("random_crop", width=193, height=9)], "outside the frame"),
        ([step("center_crop", width=193, height=9)], "outside the frame"),
        ([step("crop_objects", **SIZE)] * 2, "only once"),
        ([step("pad", left=1, fill=[1, 2])], "one number or three"),
        ([step("random_affine", scale=[2, 1])], r"\[lowest, highest\]"),
        ([step("normalize"), step("color_jitter", input="rgb", hue=0.1)], "before 'normalize'"),
        ([step("filter_objects", classes="creat")], "Did you mean 'crate'"),
        ([step("remap_labels", ids={"ball": 1})], "'ball' and 'crate' would share the id 1"),
        ([step("remap_labels", rename=["ball"])], "a table of strings"),
        ([step("coco_keypoints")], "no joint named nose"),
        ([step("rename", input="rgb", output="Depth")], "already"),
        ([step("drop", input="sensor")], "key"),
        *(([step(use)], "Give") for use in ("pad", "filter_frames", "filter_objects", "color_jitter", "remap_labels")),
    ],
)
def test_a_step_that_cannot_work_fails_in_the_plan(stored, steps, words):
    with pytest.raises(PipelineError, match=rf"step {len(steps)} \({steps[-1]['use']}\).*{words}"):
        gtpipe.batches(stored, steps)


@pytest.mark.parametrize(
    ("name", "column", "shape"),
    [
        ("detection", "image", (3, 640, 640)),
        ("mosaic", "image", (3, 640, 640)),
        ("segmentation", "semantic", (512, 512)),
        ("keypoints", "heatmaps", (8, 64, 48)),
        ("monocular_depth", "depth", (384, 512)),
        ("pose_6d", "points", (256, 256, 3)),
        ("point_cloud", "points", (144, 192, 3)),
    ],
)
def test_the_ready_pipelines_run(stored, backend, name, column, shape):
    batch = next(gtpipe.batches(stored, ROOT / "examples" / f"{name}.toml", 4, backend=backend))
    assert batch[column].shape == (4, *shape) and batch[column].numpy().any(axis=(1, 2)).any(axis=0).any()
    assert batch.present(column).all()
