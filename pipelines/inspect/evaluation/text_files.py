"""Reading the text files that Ultralytics writes with `save_txt`: one for each image in which it found something."""

import bisect
import functools
import itertools
import posixpath
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gtpipe.perception.io.limits import MAX_JSON_BYTES
from gtpipe.perception.io.locations import is_folder, read_each
from gtpipe.perception.io.source_files import Damage
from gtpipe.perception.io.text_files import read_text
from gtpipe.perception.labels.classes import MAX_CLASS_NUMBER
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.location import Location
from gtpipe.perception.readers.photos import files
from gtpipe.perception.readers.photos.yolo import BOX, LEAST_POLYGON, NO_FRACTION, are_fractions, is_label_file
from gtpipe.pipelines.inspect.evaluation import contours
from gtpipe.pipelines.inspect.evaluation.instances import Predictions
from gtpipe.pipelines.inspect.evaluation.matching import packed
from gtpipe.pipelines.inspect.evaluation.scope import Scope


class _Line(NamedTuple):
    file: int
    number: int
    class_number: float
    values: list[float]


def text_files_in(path: Location) -> list[Location]:
    """The files of predictions that `path` is or holds, itself or in `labels`."""
    if not is_folder(path):
        return [path] if path.suffix.casefold() == ".txt" else []
    for folder in (*files.named(path, files.subfolders(path), "labels"), path):
        if names := list(filter(is_label_file, files.with_suffix(folder, ".txt"))):
            return [folder / name for name in sorted(names)]
    return []


def from_text_files(place: Location, paths: Sequence[Location], scope: Scope, joints: int) -> Predictions:
    """Read boxes, polygons or poses with that many joints. Raises Damage."""
    named = scope.rows_of_names([posixpath.splitext(path.name)[0] for path in paths], str(place))
    parsed = read_each(place, lambda at: _lines(at, paths[at]), range(len(paths)))
    lines = list(itertools.chain.from_iterable(parsed))

    def refuse(is_wrong: Sequence[bool] | Array, fault: str) -> None:
        if np.any(is_wrong):
            line = lines[int(np.argmax(is_wrong))]
            raise Damage(f"line {line.number} of {paths[line.file].name} {fault}")

    classes = np.array([line.class_number for line in lines])
    refuse(~((classes >= 0) & (classes <= MAX_CLASS_NUMBER) & (classes == classes.round())), "starts with no class")
    lengths = np.array([len(line.values) for line in lines], np.int64)
    length = int(lengths[0]) if lines else BOX + 1
    # A pose has x and y for each joint, and perhaps a confidence.
    depth = next((each for each in (3, 2) if joints and length - BOX - joints * each in (0, 1)), 0)
    depth *= bool((lengths == length).all())
    is_polygon = not depth and length >= LEAST_POLYGON
    if is_polygon:
        has_scores = bool(length % 2)
        refuse((lengths < LEAST_POLYGON) | (lengths % 2 != length % 2), "is no polygon like the first line")
    else:
        has_scores = length > BOX + joints * depth
        refuse((lengths != length) | (lengths < BOX), "is not a class, a box and perhaps a score like the first line")
    scores = np.array([line.values[-1] for line in lines]) if has_scores else None
    shapes = [line.values[: len(line.values) - has_scores] for line in lines]
    outlines = shapes if is_polygon else [each[:BOX] for each in shapes]
    refuse([not are_fractions(each) for each in outlines], NO_FRACTION)
    rows = named[np.array([line.file for line in lines], np.int64)]
    found = Predictions(str(place), rows, classes.astype(np.int64), scores, np.empty(0), 0, named, are_fractions=True)
    if is_polygon:
        polygons = [np.reshape(each, (-1, 2)) for each in shapes]
        masks = _masks_of(polygons, [line.file for line in lines])
        return found._replace(boxes=np.full((len(lines), BOX), np.nan), masks=masks)
    table = np.array(shapes, float).reshape(len(lines), BOX + joints * depth)
    boxes = np.hstack([table[:, :2] - table[:, 2:BOX] / 2, table[:, 2:BOX]])
    return found._replace(boxes=boxes, keypoints=table[:, BOX:].reshape(-1, joints, depth)[..., :2] if depth else None)


def _masks_of(polygons: Sequence[Array], files: Sequence[int]) -> Callable[[int, tuple[int, int]], dict[str, Any]]:
    """Make `Predictions.masks` for polygons in fractions, each from the file with that number. Those ascend."""

    @functools.cache
    def pixel_side(file: int, size: tuple[int, int]) -> float | None:
        own = polygons[bisect.bisect_left(files, file) : bisect.bisect_right(files, file)]
        return contours.pixel_side([each * size[::-1] for each in own], size)

    def mask(at: int, size: tuple[int, int]) -> dict[str, Any]:
        return packed(contours.filled(polygons[at] * size[::-1], pixel_side(files[at], size), size), size)

    return mask


def _lines(file: int, path: Location) -> list[_Line]:
    try:
        text = read_text(path, MAX_JSON_BYTES)
    except Damage as damage:
        raise Damage(f"in {path.name}, {damage}") from None
    lines = []
    for number, line in enumerate(text.splitlines(), 1):
        try:
            values = list(map(float, line.split()))
        except ValueError:
            raise Damage(f"line {number} of {path.name} is not numbers with spaces between them") from None
        if values:
            lines.append(_Line(file, number, values[0], values[1:]))
    return lines
