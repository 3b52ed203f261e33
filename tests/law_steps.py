"""How the laws use each step. A step that is missing here fails `test_laws_know_every_step_exporter_and_reader`."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from small_runs import HEIGHT, WIDTH
from tiny_models import BOX_FINDER, GREEN, on_disk

SIZE = {"width": WIDTH, "height": HEIGHT}
PHOTOS = {"source": Path(__file__).parents[1] / "sample_data" / "solo"}


@dataclass
class Frame:
    """What a chain of geometric steps has made of the frame so far."""

    width: int = WIDTH
    height: int = HEIGHT
    has_square_pixels: bool = True

    def sized(self, width, height, *, is_rounded=False):
        self.width, self.height = width, height
        self.has_square_pixels &= not is_rounded
        return {"width": width, "height": height}

    def cropped(self, rng):
        return self.sized(self.width - rng.randrange(6, 12), self.height - rng.randrange(4, 9))

    def angle(self, rng):
        """A camera can follow a rotation only if its pixels are square."""
        return rng.uniform(15, 40) if self.has_square_pixels else 0.0


def _rotate90(rng, frame):
    frame.sized(frame.height, frame.width)
    return {"turns": rng.choice([1, -1])}


def _pad(rng, frame):
    frame.sized(frame.width + (left := rng.randrange(3, 9)), frame.height + 5)
    return {"left": left, "top": 5, "mask_fill": -1}


def _to_camera(rng, frame):
    return frame.sized(70, 56) | {"K": [[55, 0, rng.uniform(30, 38)], [0, 55, rng.uniform(24, 30)], [0, 0, 1]]}


@dataclass(frozen=True)
class Use:
    """`idle` are steps that together change nothing, or None. `busy` gives settings that do something."""

    idle: list[dict] | None
    busy: Callable[..., dict]
    needs: set[str] = field(default_factory=set)
    after: list[dict] = field(default_factory=list)
    """Steps that it needs before it."""


def edits(idle, busy, needs=""):
    return Use(None if idle is None else [idle], lambda *_: busy, set(needs.split()))


def adds(settings, needs):
    """A step that writes a new column, and so changes none that was there."""
    return edits(settings, settings, needs)


EDITING = {
    "optical_flow": adds({"output": "motion"}, "depth camera instance"),
    "boxes_from_mask": edits({}, {}, "instance boxes2d"),
    "remap_labels": edits({"rename": {"crate": "crate"}}, {"rename": {"crate": "box"}}, "boxes2d"),
    "filter_frames": edits({"max_objects": 99}, {"classes": "cone"}, "boxes2d"),
    "filter_objects": edits({"min_width": 0.5}, {"exclude": "truck"}, "boxes2d"),
    "color_jitter": edits({"brightness": [1.0, 1.0]}, {"brightness": 0.1}),
    "gaussian_blur": edits({"sigma": 0.3, "probability": 0.0}, {"sigma": 0.3}),
    "background": edits(PHOTOS | {"probability": 0.0}, PHOTOS, "instance"),
    "grayscale": edits({"probability": 0.0}, {}),
    "noise": edits({"std": 0.0}, {"std": 2.0}),
    "depth_noise": edits({"std": 0.0, "edge_dropout": 0.0}, {"std": 0.001, "edge_dropout": 0.0}, "depth"),
    "gamma": edits({"gamma": 1.0}, {}),
    "jpeg": edits({"probability": 0.0}, {}),
    "motion_blur": edits({"length": 1.0}, {"length": [1, 3]}),
    "fog": edits({"visibility": 9.0, "probability": 0.0}, {"visibility": [9, 99], "without_depth": "skip"}, "depth"),
    "defocus": edits({"radius": 0.0, "without_depth": "skip"}, {"radius": 1.0, "without_depth": "skip"}, "depth"),
    "random_erasing": edits({"probability": 0.0}, {"area": [0.02, 0.1]}),
    "one_of": edits(
        {"steps": [{"use": "noise", "std": 0.0}, {"use": "affine"}]},
        {"steps": [{"use": "noise", "std": 2.0}, {"use": "affine", "x": 2}], "probability": 0.8},
    ),
    "planar_depth": edits({}, {}, "depth camera"),
}
GEOMETRIC = {
    "resize": Use([SIZE], lambda rng, frame: frame.sized(2 * frame.width, 2 * frame.height)),
    "letterbox": Use([SIZE], lambda rng, frame: frame.sized(80, 80, is_rounded=True)),
    "pad": Use([SIZE], _pad),
    "crop": Use([SIZE], lambda rng, frame: frame.cropped(rng) | {"x": 5, "y": 3}),
    "center_crop": Use([SIZE], lambda rng, frame: frame.cropped(rng)),
    "random_crop": Use([SIZE], lambda rng, frame: frame.cropped(rng)),
    "random_resized_crop": Use(
        [SIZE | {"area": [1.0, 1.0], "ratio": [WIDTH / HEIGHT] * 2}],
        lambda rng, frame: frame.sized(60, 60, is_rounded=True) | {"area": [0.5, 0.9]},
    ),
    "crop_objects": Use(
        None, lambda rng, frame: frame.sized(40, 40, is_rounded=True) | {"margin": 0.5, "jitter": 0.1}, {"boxes2d"}
    ),
    "affine": Use([{"angle": 0}], lambda rng, frame: {"angle": frame.angle(rng), "x": 3, "scale": 1.1}),
    "random_affine": Use(
        [{"angle": 0}], lambda rng, frame: {"angle": frame.angle(rng), "shift": 0.1, "probability": 0.8}
    ),
    "flip": Use([{}, {}], lambda rng, frame: {"direction": rng.choice(["horizontal", "vertical"])}),
    "random_flip": Use([{"probability": 0.0}], lambda rng, frame: {}),
    "rotate90": Use([{"turns": 1}, {"turns": -1}], _rotate90),
}
CAMERAS = {
    "to_camera": Use([{}], _to_camera, {"camera"}),
    "level_camera": edits({}, {}, "camera"),  # these scenes' cameras are level, until a step rolls them
}
"""Geometric steps that need a camera."""
DERIVING = {
    "range": adds({"input": "depth"}, "depth camera"),
    "points": adds({"input": "depth"}, "depth camera"),
    "disparity": adds({"input": "depth"}, "depth camera"),
    "normals_from_depth": adds({"input": "depth", "output": "slopes"}, "depth camera"),
    "normals": adds({"input": "normal", "output": "unit_normal"}, "normal"),
    "project_boxes3d": adds({}, "boxes3d camera"),
    "instance_masks": adds({"input": "instance", "count": 3, "objects": "instances"}, "instance"),
    "one_hot": adds({"input": "semantic", "count": 9}, "semantic"),
    "semantic_from_instance": adds({"input": "instance", "output": "classes"}, "instance"),
    "keypoint_heatmaps": adds({"input": "keypoints"}, "keypoints"),
    "coco_keypoints": adds({"input": "keypoints", "output": "coco"}, "keypoints"),
    "colorize": adds({"input": "depth", "near": 1.0, "far": 5.0}, "depth"),
    "normalize": adds({"input": "rgb", "output": "image"}, ""),
    "cast": adds({"input": "instance", "to": "long", "output": "long_ids"}, "instance"),
    "model": adds({"path": on_disk(GREEN), "input": "rgb", "output": "guess", "kind": "map"}, ""),
    "detections": dataclasses.replace(
        adds({"format": "yolo", "input": "found", "output": "finds", "frame": "current"}, ""),
        after=[
            {"use": "normalize", "input": "rgb", "output": "shown"},
            {"use": "model", "path": on_disk(BOX_FINDER), "input": "shown"},
        ],
    ),
}
DECLARING = {
    "axes": edits({"to": "unity"}, {"to": "opencv"}, "camera"),
    "rename": Use(
        [{"input": "camera", "output": "lens"}, {"input": "lens", "output": "camera"}],
        lambda *_: {"input": "camera", "output": "lens"},
        {"camera"},
    ),
    "drop": edits(None, {"input": "metrics"}, "metrics"),
}
ALONE = EDITING | GEOMETRIC | CAMERAS | DERIVING | DECLARING
# These give a row something of other rows, which is their purpose. test_composites.py has what is left of laws 2 to 4.
MIXING = {"mosaic": edits(SIZE | {"probability": 0.0}, SIZE), "copy_paste": edits({"share": 0.0}, {}, "instance")}
USES = ALONE | MIXING
_ORDER = {"optical_flow": -1, "rename": 1, "depth_noise": 1}
"""The steps that come first or last among their like."""
_NOT_WITH_FLOW = {*MIXING, "background", "level_camera"}


def usable(names, columns):
    """Those of these steps that a source with these columns can take."""
    refused = _NOT_WITH_FLOW if "flow" in columns else ()
    return [name for name in names if USES[name].needs <= set(columns) and name not in refused]


def _steps(name, settings):
    return [*USES[name].after, *({"use": name, **each} for each in settings)]


def idle(names):
    return [step for name in names for step in _steps(name, USES[name].idle or ())]


def busy(rng, names):
    frame = Frame()
    return [step for name in names for step in _steps(name, [USES[name].busy(rng, frame)])]


def dealt(rng, names, count):
    """Every name once, in `count` random chains. Each is in an order that a pipeline allows."""
    others = [name for name in names if name != "optical_flow"]  # it joins the first chain that it can
    shuffled = rng.sample(others, len(others))

    def phase(name):
        phases = EDITING | MIXING, GEOMETRIC | CAMERAS, DERIVING, DECLARING
        return [name in each for each in phases].index(True), _ORDER.get(name, 0)

    chains = [shuffled[start::count] for start in range(count)]
    if "optical_flow" in names:
        next(filter(_NOT_WITH_FLOW.isdisjoint, chains), []).append("optical_flow")
    return [sorted(chain, key=phase) for chain in chains]
