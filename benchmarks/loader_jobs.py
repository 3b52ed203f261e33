"""The pipelines that the loader's benchmark runs, and the check that gtpipe and a peer give the same for them."""

import tomllib
from pathlib import Path
from typing import Any

import frames
import numpy as np
import opencv_loader
import opencv_peer as peer
from opencv_loader import Pipeline, Step, span

import gtpipe

CHECKED = 4


def _example(name: str) -> Pipeline:
    return tomllib.loads((frames.ROOT / "examples" / f"{name}.toml").read_text())


EXAMPLES = {name: _example(name) for name in ("feed", "detection", "segmentation", "monocular_depth")}
_NORMALIZE = EXAMPLES["detection"]["step"][-1]
_ROTATE = {"use": "random_affine", "width": 512, "height": 384, "angle": 15, "scale": [0.4, 0.7], "shift": 0.1}
_FLIP = {"use": "random_flip"}
_JITTER = {"use": "color_jitter", "brightness": 0.3, "contrast": 0.3, "saturation": 0.3}


def _boxes(*steps: Step) -> Pipeline:
    return {"keep": ["image", "boxes2d"], "step": [*steps, _NORMALIZE]}


ROTATED = _boxes(_ROTATE, _FLIP, _JITTER)
"""Boxes are tight on the rotated instance mask."""
BY_CORNERS = _boxes({"use": "drop", "input": ["instance", "semantic"]}, _ROTATE, _FLIP, _JITTER)
"""Boxes follow their corners, which is all that a peer without masks can do."""
VARIANTS = {
    "500x375": _boxes(_ROTATE | {"width": 500, "height": 375}, _FLIP, _JITTER),
    "448x448": _boxes(_ROTATE | {"width": 448, "height": 448}, _FLIP, _JITTER),
    "any angle": _boxes(_ROTATE | {"angle": 180}, _FLIP, _JITTER),
    "no rotation": _boxes(_ROTATE | {"angle": 0}, _FLIP, _JITTER),
    "flip first": _boxes(_FLIP, _ROTATE, _JITTER),
    "jitter before the flip": _boxes(_ROTATE, _JITTER, _FLIP),
}


def fixed(pipeline: Pipeline) -> Pipeline:
    """The pipeline with one value for each random setting, since no two libraries draw alike."""

    def one_value(step: Step) -> Step:
        centres = {"angle": 0, "shift": 0, "hue": 0, "scale": 1, "brightness": 1, "contrast": 1, "saturation": 1}
        # Uneven, so that no pixel is sampled just between two.
        values = {name: np.dot(span(step, name, at), [0.7137, 0.2863]) for name, at in centres.items() if name in step}
        return step | {name: [float(value)] * 2 for name, value in values.items()}

    overrides = {
        "random_flip": {"probability": 1},
        "random_resized_crop": {"area": [1, 1], "ratio": [4 / 3, 4 / 3]},
        "gaussian_blur": {"sigma": [1.1, 1.1], "probability": 1},
        "noise": {"std": [0.1, 0.1]},
    }
    return pipeline | {"step": [one_value(step) | overrides.get(step["use"], {}) for step in pipeline["step"]]}


def check_batch(data: Path, pipeline: Pipeline, backend: str) -> Any:
    return next(iter(gtpipe.batches(gtpipe.open(data)[:CHECKED], fixed(pipeline), CHECKED, backend=backend)))


def check(data: Path, pipeline: Pipeline, backend: str, theirs: opencv_loader.RunFrames) -> None:
    """Raise unless gtpipe and the peer agree on the first frames."""
    batch = check_batch(data, pipeline, backend)
    for row in range(CHECKED):
        expected = opencv_loader.augment(theirs.read(row), fixed(pipeline), np.random.default_rng())
        check_image(batch["image"][row].numpy(), opencv_loader.normalized(expected["image"]))
        if "boxes2d" in expected:
            check_boxes(batch["boxes2d"][row], expected["boxes2d"])
        for name in expected.keys() & {"instance", "semantic", "depth"}:
            ours, other = batch[name][row].numpy(), expected[name]
            if name == "semantic":  # the peer has class numbers of its own
                numbers = {each: np.median(ours[other == each]) for each in np.unique(other)}
                _require(len(set(numbers.values())) == len(numbers), "classes")
                other = np.vectorize(numbers.get)(other)
            _require(np.isclose(ours, other, rtol=1e-4).mean() > 0.995, f"values of '{name}'")


def check_image(ours: np.ndarray, theirs: np.ndarray) -> None:
    """The peers round to bytes after each change, and some read JPEGs."""
    levels = np.abs(ours - theirs).mean() * 255 * peer.STD.mean()
    _require(levels < 2.5, f"images, by {levels:.1f} levels")


def check_boxes(ours: list[dict[str, float]], theirs: np.ndarray) -> None:
    """OpenCV may sample a mask one pixel to the side, which can change a box that ends in a sliver."""
    expected = {box[0]: box[1:] for box in theirs if box[3]}
    found = {box["instance_id"]: [box[key] for key in ("x", "y", "width", "height")] for box in ours}
    equal = sum(np.abs(found[id_] - expected[id_]).max() <= 1 for id_ in found.keys() & expected.keys())
    total = len(found.keys() | expected.keys())
    _require(equal > 0.95 * total, f"boxes: {equal} of {total} are equal")


def _require(is_equal: bool, what: str) -> None:
    if not is_equal:
        raise ValueError(f"gtpipe and its peer give different {what}")
