"""The loader's peer: a pipeline's steps done with OpenCV, on one frame at a time.

Like gtpipe, it multiplies the matrices of geometric steps and resamples once.
"""

import functools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import opencv_peer as peer
import OpenEXR

Pipeline = dict[str, Any]
Step = dict[str, Any]
Size = tuple[int, int]

MOST_OBJECTS = 256
LUMA = np.array([0.299, 0.587, 0.114])
_NORMALIZED = ((np.arange(256) / 255 - peer.MEAN[:, None]) / peer.STD[:, None]).astype(np.float32)


@dataclass
class Frame:
    """Decoded files. `boxes` has rows of id, x, y, width and height; a mask comes with the list of its colours."""

    rgb: np.ndarray
    boxes: np.ndarray | None = None
    instance: tuple[np.ndarray, list[dict[str, Any]]] | None = None
    semantic: tuple[np.ndarray, list[dict[str, Any]]] | None = None
    depth: np.ndarray | None = None


def listed_boxes(file: Path) -> np.ndarray:
    boxes = peer.read_frame(file)[2]["BoundingBox2DAnnotation"]["values"]
    return np.array([[box["instanceId"], *box["origin"], *box["dimension"]] for box in boxes])


def read_run(file: Path, keep: list[str]) -> Frame:
    """Decode what the kept columns need of a SOLO frame. Boxes are made tight on the instance mask, as gtpipe's are."""
    _, capture, annotations = peer.read_frame(file)

    def mask(kind: str) -> tuple[np.ndarray, list[dict[str, Any]]]:
        record = annotations[f"{kind}SegmentationAnnotation"]
        return cv2.imread(file.parent / record["filename"], cv2.IMREAD_UNCHANGED), record["instances"]

    frame = Frame(cv2.imread(file.parent / capture["filename"], cv2.IMREAD_COLOR_RGB))
    if "boxes2d" in keep:
        frame.instance = mask("Instance")
    if "semantic" in keep:
        colors, classes = mask("Semantic")
        frame.semantic = colors, [{"color": each["pixelValue"], "instanceId": n} for n, each in enumerate(classes, 1)]
    if "depth" in keep:
        exr = OpenEXR.File(str(file.parent / annotations["DepthAnnotation"]["filename"]), separate_channels=True)
        distance = exr.channels()["R"].pixels
        frame.depth = distance * _cosines(distance.shape, capture["matrix"][0], capture["matrix"][4])
    return frame


@functools.cache
def _cosines(shape: Size, x_scale: float, y_scale: float) -> np.ndarray:
    """What turns each pixel's distance into planar depth."""
    y, x = ((2 * np.arange(length) + 1) / length - 1 for length in shape)
    return (1 / np.sqrt(1 + (x / x_scale) ** 2 + (y[:, None] / y_scale) ** 2)).astype(np.float32)


def span(step: Step, name: str, centre: float) -> tuple[float, float]:
    """A setting's lowest and highest value. One number is a distance from `centre`."""
    value = step.get(name, 0)
    return tuple(value) if isinstance(value, list) else (centre - value, centre + value)


def _scaling(x: float, y: float, left: float = 0, top: float = 0) -> np.ndarray:
    return np.array([[x, 0, left], [0, y, top], [0, 0, 1]], float)


def _step_matrix(step: Step, old: Size, new: Size, rng: np.random.Generator) -> np.ndarray:
    (width, height), (new_width, new_height) = old, new
    match step["use"]:
        case "resize":
            return _scaling(new_width / width, new_height / height)
        case "letterbox":
            scale = min(new_width / width, new_height / height)
            return _scaling(scale, scale, (new_width - scale * width) // 2, (new_height - scale * height) // 2)
        case "random_flip" if rng.random() < step.get("probability", 0.5):
            return _scaling(-1, 1, width)
        case "random_resized_crop":
            ratios = np.broadcast_to(step.get("ratio", [3 / 4, 4 / 3]), 2)
            area, ratio = rng.uniform(*step["area"]) * width * height, math.exp(rng.uniform(*np.log(ratios)))
            wide, high = min(round(math.sqrt(area * ratio)), width), min(round(math.sqrt(area / ratio)), height)
            left, top = rng.integers(width - wide + 1), rng.integers(height - high + 1)
            return _scaling(new_width / wide, new_height / high) @ _scaling(1, 1, -left, -top)
        case "random_affine":
            angle, scale = rng.uniform(*span(step, "angle", 0)), rng.uniform(*span(step, "scale", 1))
            matrix = cv2.getRotationMatrix2D((width / 2, height / 2), angle, scale)
            matrix[:, 2] += np.subtract(new, old) / 2 + rng.uniform(*span(step, "shift", 0), 2) * new
            return np.vstack([matrix, [0, 0, 1]])
    return np.eye(3)


def geometry(steps: list[Step], size: Size, rng: np.random.Generator) -> tuple[np.ndarray, Size]:
    """The matrix of all geometric steps, and the size that they give."""
    matrix = np.eye(3)
    for step in steps:
        new = step.get("width", size[0]), step.get("height", size[1])
        matrix, size = _step_matrix(step, size, new, rng) @ matrix, new
    return matrix, size


def _warp(image: np.ndarray, matrix: np.ndarray, size: Size, fill: int | None = None) -> np.ndarray:
    """Resample bilinearly, or with no `fill` take the nearest pixel. A crop takes `resize`, which is faster."""
    window = (np.linalg.inv(matrix) @ [[0, size[0]], [0, size[1]], [1, 1]])[:2]
    (left, right), (top, bottom) = corners = np.sort(window).round().astype(int)
    is_crop = matrix[0, 1] == 0 and np.abs(np.sort(window) - corners).max() < 1e-6
    if is_crop and min(left, top) >= 0 and right <= image.shape[1] and bottom <= image.shape[0]:
        method = cv2.INTER_NEAREST_EXACT if fill is None else cv2.INTER_LINEAR
        resized = cv2.resize(image[top:bottom, left:right], size, interpolation=method)
        return cv2.flip(resized, 1) if matrix[0, 0] < 0 else resized
    between_centres = _scaling(1, 1, -0.5, -0.5) @ matrix @ _scaling(1, 1, 0.5, 0.5)
    method = cv2.INTER_NEAREST if fill is None else cv2.INTER_LINEAR
    return cv2.warpAffine(image, between_centres[:2], size, flags=method, borderValue=(fill or 0,) * 4)


def moved_boxes(boxes: np.ndarray, matrix: np.ndarray, size: Size) -> np.ndarray:
    """The boxes around the moved corners, less those that have left the image."""
    centres = (boxes[:, 1:3] + boxes[:, 3:] / 2) @ matrix[:2, :2].T + matrix[:2, 2]
    halves = boxes[:, 3:] / 2 @ np.abs(matrix[:2, :2].T)
    low, high = (centres - halves).clip(0, size), (centres + halves).clip(0, size)
    return np.hstack([boxes[:, :1], low, high - low])[(high > low).all(axis=1)]


def jitter_amounts(step: Step, rng: np.random.Generator) -> list[float]:
    """Brightness, contrast, saturation and hue."""
    factors = [rng.uniform(*span(step, name, 1)) for name in ("brightness", "contrast", "saturation")]
    return [*factors, rng.uniform(*span(step, "hue", 0))]


def _jitter(rgb: np.ndarray, brightness: float, contrast: float, saturation: float, hue: float) -> np.ndarray:
    rgb = cv2.convertScaleAbs(rgb, alpha=brightness)
    if contrast != 1 or saturation != 1:  # both are linear, so they take one pass
        grey = LUMA @ cv2.mean(rgb)[:3] if contrast != 1 else 0
        mixing = contrast * (saturation * np.eye(3) + (1 - saturation) * LUMA)
        rgb = cv2.transform(rgb, np.hstack([mixing, np.full((3, 1), (1 - contrast) * grey)]))
    if hue:
        table = np.arange(256, dtype=np.uint8).repeat(3).reshape(256, 1, 3)
        table[:, 0, 0] = (np.arange(256) + round(hue * 180)) % 180
        rgb = cv2.cvtColor(cv2.LUT(cv2.cvtColor(rgb, cv2.COLOR_RGB2HSV), table), cv2.COLOR_HSV2RGB)
    return rgb


def _recolor(rgb: np.ndarray, step: Step, rng: np.random.Generator) -> np.ndarray:
    match step["use"]:
        case "color_jitter":
            return _jitter(rgb, *jitter_amounts(step, rng))
        case "gaussian_blur" if rng.random() < step["probability"]:
            side = 2 * math.ceil(3 * step["sigma"][1]) + 1
            return cv2.GaussianBlur(rgb, (side, side), rng.uniform(*step["sigma"]))
        case "noise":
            noise = cv2.randn(np.empty(rgb.shape, np.int16), (0, 0, 0), (rng.uniform(*step["std"]),) * 3)
            return cv2.add(rgb, noise, dtype=cv2.CV_8U)
    return rgb


def augment(frame: Frame, pipeline: Pipeline, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """The kept columns. The image is still bytes, since those are best normalised on the device that takes them."""
    steps, keep = pipeline["step"], pipeline["keep"]
    matrix, size = geometry(steps, frame.rgb.shape[1::-1], rng)
    rgb = _warp(frame.rgb, matrix, size, max(step.get("fill", 0) for step in steps))
    for step in steps:
        rgb = _recolor(rgb, step, rng)
    result = {"image": rgb}
    limits = next((step for step in steps if step["use"] == "filter_objects"), {})
    if frame.depth is not None:
        result["depth"] = _warp(frame.depth, matrix, size)
    if frame.semantic:
        result["semantic"] = peer.ids_and_boxes(_warp(frame.semantic[0], matrix, size), frame.semantic[1])[0]
    if frame.instance:
        colors = _warp(frame.instance[0], matrix, size)
        ids, boxes = peer.ids_and_boxes(colors, frame.instance[1], "instance" in keep, limits.get("min_pixels", 1))
        if "instance" in keep:
            result["instance"] = ids
        if frame.semantic:
            result["semantic"][ids < 0] = -1
    elif frame.boxes is not None:
        boxes = moved_boxes(frame.boxes, matrix, size)
    else:
        return result
    boxes = boxes[(boxes[:, 3] >= limits.get("min_width", 0)) & (boxes[:, 4] >= limits.get("min_height", 0))]
    result["boxes2d"] = np.zeros((MOST_OBJECTS, 5), np.float32)
    result["boxes2d"][: len(boxes)] = boxes
    return result


def normalized(rgb: np.ndarray) -> np.ndarray:
    image = np.empty((3, *rgb.shape[:2]), np.float32)
    for plane, table, out in zip(cv2.split(rgb), _NORMALIZED, image, strict=True):
        cv2.LUT(plane, table, out)
    return image


class RunFrames:
    """A map-style dataset of a SOLO run's own files, after a pipeline."""

    def __init__(self, files: list[Path], pipeline: Pipeline) -> None:
        self.files, self.pipeline = files, pipeline

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return augment(self.read(index % len(self)), self.pipeline, np.random.default_rng(index))

    def read(self, index: int) -> Frame:
        return read_run(self.files[index], self.pipeline["keep"])


class JpegFrames(RunFrames):
    """The run's images saved as JPEGs beforehand, with its boxes in memory. Boxes follow their corners."""

    def __init__(self, files: list[Path], pipeline: Pipeline) -> None:
        super().__init__(files, pipeline)
        self.boxes = [np.load(file.with_suffix(".npy")) for file in files]

    def read(self, index: int) -> Frame:
        return Frame(cv2.imread(self.files[index], cv2.IMREAD_COLOR_RGB), self.boxes[index])


class ResizedFrames(RunFrames):
    """The run's images resized beforehand and held in RAM, as Ultralytics and FFCV can do."""

    def __init__(self, files: list[Path], pipeline: Pipeline) -> None:
        super().__init__(files, pipeline)
        self.frames = [Frame(**np.load(file)) for file in files]

    def read(self, index: int) -> Frame:
        return self.frames[index]


def save_jpeg(file: Path, target: Path) -> None:
    cv2.imwrite(target, read_run(file, []).rgb[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 95])
    np.save(target.with_suffix(".npy"), listed_boxes(file))


def save_resized(file: Path, target: Path, longest_side: int) -> None:
    rgb = read_run(file, []).rgb
    scale = longest_side / max(rgb.shape)
    np.savez(target, rgb=cv2.resize(rgb, None, fx=scale, fy=scale), boxes=listed_boxes(file) * [1, *[scale] * 4])
