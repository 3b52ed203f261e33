"""What a practised engineer would write with OpenCV and NumPy, straight over the SOLO files."""

import json
from pathlib import Path
from typing import Any

import cv2
import imagecodecs
import numpy as np
import OpenEXR

WIDTH, HEIGHT = 512, 384
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
_NORMALIZED = ((np.arange(256) / 255 - MEAN[:, None]) / STD[:, None]).astype(np.float32)

cv2.setNumThreads(1)  # frames run in parallel instead


def frame_files(solo: Path) -> list[Path]:
    return sorted(solo.glob("sequence.*/step*.frame_data.json"), key=lambda file: int(file.parent.suffix[1:]))


def read_frame(file: Path) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The frame, its capture, and the capture's annotations by type."""
    frame = json.loads(file.read_bytes())
    capture = frame["captures"][0]
    return frame, capture, {each["@type"].rpartition(".")[2]: each for each in capture["annotations"]}


def ids_and_boxes(bgra: np.ndarray, instances: list[dict[str, Any]]) -> tuple[np.ndarray, np.ndarray]:
    """The id map, and rows of id, x, y, width, height. One pass finds the runs, and the rest works on those."""
    colors = np.array([each["color"] for each in instances], np.uint8)[:, [2, 1, 0, 3]].copy().view(np.uint32)[:, 0]
    order = np.argsort(colors)
    colors, ids = colors[order], np.array([0] + [instances[at]["instanceId"] for at in order], np.int32)
    return _over_runs(bgra.view(np.uint32)[..., 0], colors, ids)


def _over_runs(
    image: np.ndarray, keys: np.ndarray, ids: np.ndarray, paint: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """`keys` are the ascending values that `image` shows for `ids[1:]`."""
    (height, width), pixels = image.shape, image.ravel()
    is_start = np.empty(len(pixels), bool)
    np.not_equal(pixels[1:], pixels[:-1], out=is_start[1:])
    is_start[::width] = True
    starts = np.flatnonzero(is_start)
    lengths = np.diff(starts, append=len(pixels))
    found = np.searchsorted(keys, pixels[starts]).clip(max=len(keys) - 1)
    owners = np.where(keys[found] == pixels[starts], found + 1, 0)
    y, x = np.divmod(starts, width)
    left, top, right, bottom = np.repeat([[width], [height], [0], [0]], len(ids), axis=1)
    np.minimum.at(left, owners, x)
    np.minimum.at(top, owners, y)
    np.maximum.at(right, owners, x + lengths)
    np.maximum.at(bottom, owners, y + 1)
    boxes = np.stack([ids, left, top, right - left, bottom - top], axis=1)[1:]
    return np.repeat(ids[owners], lengths).reshape(height, width) if paint else image, boxes[boxes[:, 3] > 0]


def _nearest(image: np.ndarray) -> np.ndarray:
    return cv2.resize(image, (WIDTH, HEIGHT), interpolation=cv2.INTER_NEAREST_EXACT)


def resized_frame(file: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The training feed before normalising: RGB bytes, ids and boxes."""
    _, capture, annotations = read_frame(file)
    masks = annotations["InstanceSegmentationAnnotation"]
    rgb = cv2.resize(cv2.imread(file.parent / capture["filename"], cv2.IMREAD_COLOR_RGB), (WIDTH, HEIGHT))
    mask = _nearest(cv2.imread(file.parent / masks["filename"], cv2.IMREAD_UNCHANGED))
    return rgb, *ids_and_boxes(mask, masks["instances"])


def feed_frame(file: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rgb, ids, boxes = resized_frame(file)
    image = np.empty((3, HEIGHT, WIDTH), np.float32)
    for plane, table, out in zip(cv2.split(rgb), _NORMALIZED, image, strict=True):
        cv2.LUT(plane, table, out)
    return image, ids, boxes


def feed_and_discard(file: Path) -> None:
    """The peer is not charged for sending its results between processes, nor for stacking them."""
    feed_frame(file)


def decode_only(file: Path) -> None:
    """With the fastest decoders there are, which for PNG is not OpenCV."""
    _, capture, annotations = read_frame(file)
    for name in (each["filename"] for each in (capture, *annotations.values()) if "filename" in each):
        if name.endswith(".exr"):
            OpenEXR.File(str(file.parent / name), separate_channels=True)
        else:
            imagecodecs.png_decode((file.parent / name).read_bytes())


def resize_and_write(file: Path, out: Path) -> None:
    frame, capture, annotations = read_frame(file)
    (folder := out / file.parent.name).mkdir(parents=True, exist_ok=True)
    scale = np.divide((WIDTH, HEIGHT), capture["dimension"]).tolist()
    for record in (each for each in (capture, *annotations.values()) if "filename" in each):
        source, target = file.parent / record["filename"], folder / record["filename"]
        if record is capture:
            cv2.imwrite(target, cv2.resize(cv2.imread(source), (WIDTH, HEIGHT)))
        elif source.suffix == ".png":
            cv2.imwrite(target, _nearest(cv2.imread(source, cv2.IMREAD_UNCHANGED)))
        else:
            depth = OpenEXR.File(str(source), separate_channels=True).channels()["R"].pixels
            OpenEXR.File({"compression": OpenEXR.ZIP_COMPRESSION}, {"R": _nearest(depth)}).write(str(target))
        record["dimension"] = [WIDTH, HEIGHT]
    for box in annotations["BoundingBox2DAnnotation"]["values"]:
        for key in ("origin", "dimension"):
            box[key] = [box[key][0] * scale[0], box[key][1] * scale[1]]
    (folder / file.name).write_text(json.dumps(frame))


class Frames:
    """For a PyTorch DataLoader. Bytes go to the GPU and are normalised there, which is the faster way."""

    def __init__(self, files: list[Path]) -> None:
        self._files = files

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rgb, ids, boxes = self.resized(index)
        return rgb, ids, np.pad(boxes, ((0, 256 - len(boxes)), (0, 0)))

    def resized(self, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return resized_frame(self._files[index])


class RawFrames(Frames):
    """The strong do-it-yourself peer: pixels and 16-bit ids, decoded once into memory-mapped arrays."""

    def __init__(self, files: list[Path], folder: Path) -> None:
        super().__init__(files)
        height, width = cv2.imread(next(files[0].parent.glob("*.png"))).shape[:2]
        self._rgb = np.memmap(folder / "rgb.raw", np.uint8, "w+", shape=(len(files), height, width, 3))
        self._ids = np.memmap(folder / "ids.raw", np.int16, "w+", shape=(len(files), height, width))
        self._listed = [np.empty(0)] * len(files)

    def store(self, index: int, rgb: np.ndarray, ids: np.ndarray, listed: list[int]) -> None:
        self._rgb[index], self._ids[index], self._listed[index] = rgb, ids, np.array([0, *sorted(listed)], np.int16)

    def resized(self, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        ids, listed = _nearest(self._ids[index]), self._listed[index]
        return cv2.resize(self._rgb[index], (WIDTH, HEIGHT)), ids, _over_runs(ids, listed[1:], listed, False)[1]
