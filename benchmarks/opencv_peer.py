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

cv2.setNumThreads(1)  # frames run in parallel instead


def frame_files(solo: Path) -> list[Path]:
    return sorted(solo.glob("sequence.*/step*.frame_data.json"), key=lambda file: int(file.parent.suffix[1:]))


def read_frame(file: Path) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The frame, its capture, and the capture's annotations by type."""
    frame = json.loads(file.read_bytes())
    capture = frame["captures"][0]
    return frame, capture, {each["@type"].rpartition(".")[2]: each for each in capture["annotations"]}


def ids_and_boxes(
    bgra: np.ndarray, instances: list[dict[str, Any]], paint: bool = True, min_pixels: int = 1
) -> tuple[np.ndarray | None, np.ndarray]:
    """The id map, if `paint`, and rows of id, x, y, width, height. Objects with too few pixels become -1.

    One pass finds the runs, and the rest works on those.
    """
    colors = np.array([each["color"] for each in instances], np.uint8)[:, [2, 1, 0, 3]].copy().view(np.uint32)[:, 0]
    order = np.argsort(colors)
    colors, ids = colors[order], np.array([0] + [instances[at]["instanceId"] for at in order], np.int32)
    (height, width), pixels = bgra.shape[:2], bgra.view(np.uint32).ravel()
    is_start = np.empty(len(pixels), bool)
    np.not_equal(pixels[1:], pixels[:-1], out=is_start[1:])
    is_start[::width] = True
    starts = np.flatnonzero(is_start)
    lengths = np.diff(starts, append=len(pixels))
    found = np.searchsorted(colors, pixels[starts]).clip(max=len(colors) - 1)
    owners = np.where(colors[found] == pixels[starts], found + 1, 0)
    y, x = np.divmod(starts, width)
    left, top, right, bottom = np.repeat([[width], [height], [0], [0]], len(ids), axis=1)
    np.minimum.at(left, owners, x)
    np.minimum.at(top, owners, y)
    np.maximum.at(right, owners, x + lengths)
    np.maximum.at(bottom, owners, y + 1)
    ids[np.bincount(owners, lengths, len(ids)) < min_pixels] = -1
    boxes = np.stack([ids, left, top, right - left, bottom - top], axis=1)[ids > 0]
    return np.repeat(ids[owners], lengths).reshape(height, width) if paint else None, boxes


def _nearest(image: np.ndarray) -> np.ndarray:
    return cv2.resize(image, (WIDTH, HEIGHT), interpolation=cv2.INTER_NEAREST_EXACT)


def _with_files(file: Path, *records: dict[str, Any]) -> list[dict[str, Any]]:
    """Unity's groceries sample lacks some of the files that it names."""
    return [each for each in records if "filename" in each and (file.parent / each["filename"]).exists()]


def decode_only(file: Path) -> None:
    """With the fastest decoders there are, which for PNG is not OpenCV."""
    _, capture, annotations = read_frame(file)
    for name in (each["filename"] for each in _with_files(file, capture, *annotations.values())):
        if name.endswith(".exr"):
            OpenEXR.File(str(file.parent / name), separate_channels=True)
        else:
            imagecodecs.png_decode((file.parent / name).read_bytes())


def resize_and_write(file: Path, out: Path) -> None:
    frame, capture, annotations = read_frame(file)
    (folder := out / file.parent.name).mkdir(parents=True, exist_ok=True)
    scale = np.divide((WIDTH, HEIGHT), capture["dimension"]).tolist()
    for record in _with_files(file, capture, *annotations.values()):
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
