"""How the laws use each step. A step that is missing here fails `test_laws_know_every_step_exporter_and_reader`."""

from collections.abc import Callable
from dataclasses import dataclass, field

from small_runs import HEIGHT, WIDTH

SIZE = {"width": WIDTH, "height": HEIGHT}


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
    return {"left": left, "top": 5}


@dataclass(frozen=True)
class Use:
    """`idle` are steps that together change nothing, or None. `busy` gives settings that do something."""

    idle: list[dict] | None
    busy: Callable[..., dict]
    needs: set[str] = field(default_factory=set)


def edits(idle, busy, needs=""):
    return Use(None if idle is None else [idle], lambda *_: busy, set(needs.split()))


def adds(settings, needs):
    """A step that writes a new column, and so changes none that was there."""
    return edits(settings, settings, needs)


EDITING = {
    "boxes_from_mask": edits({}, {}, "instance boxes2d"),
    "remap_labels": edits({"rename": {"crate": "crate"}}, {"rename": {"crate": "box"}}, "boxes2d"),
    "filter_frames": edits({"max_objects": 99}, {"classes": "cone"}, "boxes2d"),
    "filter_objects": edits({"min_width": 0.5}, {"exclude": "truck"}, "boxes2d"),
    "color_jitter": edits({"brightness": [1.0, 1.0]}, {"brightness": 0.1}),
    "gaussian_blur": edits({"sigma": 0.3, "probability": 0.0}, {"sigma": 0.3}),
    "grayscale": edits({"probability": 0.0}, {}),
    "noise": edits({"std": 0.0}, {"std": 2.0}),
    "depth_noise": edits({"std": 0.0, "edge_dropout": 0.0}, {"std": 0.001, "edge_dropout": 0.0}, "depth"),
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
    "crop_objects": Use(None, lambda rng, frame: frame.sized(40, 40, is_rounded=True) | {"margin": 0.5}, {"boxes2d"}),
    "affine": Use([{"angle": 0}], lambda rng, frame: {"angle": frame.angle(rng), "x": 3, "scale": 1.1}),
    "random_affine": Use([{"angle": 0}], lambda rng, frame: {"angle": frame.angle(rng), "shift": 0.1}),
    "flip": Use([{}, {}], lambda rng, frame: {"direction": rng.choice(["horizontal", "vertical"])}),
    "random_flip": Use([{"probability": 0.0}], lambda rng, frame: {}),
    "rotate90": Use([{"turns": 1}, {"turns": -1}], _rotate90),
}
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
USES = EDITING | GEOMETRIC | DERIVING | DECLARING


def usable(names, columns):
    """Those of these steps that a source with these columns can take."""
    return [name for name in names if USES[name].needs <= set(columns)]


def idle(names):
    return [{"use": name, **settings} for name in names for settings in USES[name].idle or ()]


def busy(rng, names):
    frame = Frame()
    return [{"use": name, **USES[name].busy(rng, frame)} for name in names]


def dealt(rng, names, count):
    """Every name once, in `count` random chains. Each is in an order that a pipeline allows."""
    shuffled = rng.sample(list(names), len(names))

    def phase(name):
        return [name in each for each in (EDITING, GEOMETRIC, DERIVING, DECLARING)].index(True), name == "rename"

    return [sorted(shuffled[start::count], key=phase) for start in range(count)]
