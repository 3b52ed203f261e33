"""Reading captures for an evaluation: in parts, on threads, and with the sizes of their frames."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from gtpipe.errors import DataError
from gtpipe.perception.dataset import Row
from gtpipe.perception.exporters.common.trainer_format import Frame
from gtpipe.perception.labels.boxes import Detections
from gtpipe.perception.labels.detections import Detector
from gtpipe.perception.labels.records import numbers
from gtpipe.perception.model import kinds, links
from gtpipe.perception.model.captures import Captures, Progress
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import KEYS, Column, Schema
from gtpipe.pipelines.inspect.evaluation.class_names import UnknownClassError
from gtpipe.pipelines.runtime.resources import captures_at_once
from gtpipe.pipelines.runtime.runner import bytes_per_capture
from gtpipe.pipelines.runtime.threads import ThreadPool

_Result = TypeVar("_Result")
_SIDES = kinds.HEIGHT, kinds.WIDTH
_FRAMED = kinds.RGB, *kinds.IDS, kinds.DEPTH, kinds.RANGE, kinds.IMAGE

DAMAGED = "a file of it is damaged, which `gtpipe validate` names"
ROWS_AT_ONCE = 512
"""How many captures to read at once, if no pixels are kept."""
_BYTES_AT_ONCE = 16 << 20


@dataclass(frozen=True)
class Workers:
    """How captures are read: on how many threads, who is told how far they are, and whether damage stops them."""

    count: int
    progress: Progress | None = None
    skips_damage: bool = False

    def map(
        self, doing: str, function: Callable[[Array], _Result], total: int, decoded: Schema
    ) -> tuple[list[_Result], dict[int, DataError]]:
        """Apply a function to consecutive parts of the numbers below `total`. It holds a part's `decoded` columns.

        Returns:
            Its results in order, and the error for each number that was skipped as damaged.
        """
        damaged: dict[int, DataError] = {}

        def results_of(part: Array) -> list[_Result]:
            try:
                return [function(part)]
            except DataError as error:
                if isinstance(error, UnknownClassError) or not self.skips_damage:
                    raise
                if len(part) > 1:
                    return [result for one in part for result in results_of(one[None])]
                damaged[int(part[0])] = error
                return []

        bytes_each, results = bytes_per_capture(decoded), list[_Result]()
        at_once = int(np.clip(_BYTES_AT_ONCE // max(bytes_each, 1), 1, ROWS_AT_ONCE))
        parts = [np.arange(start, min(start + at_once, total)) for start in range(0, total, at_once)]
        with ThreadPool(1, captures_at_once(self.count, at_once * bytes_each)) as pool:
            for part, own in zip(parts, pool.ahead(results_of, parts), strict=True):
                if self.progress:
                    self.progress(doing, int(part[-1]) + 1, total)
                results += own
        return results, damaged


class _Masks(NamedTuple):
    """The `MaskReader` of some captures."""

    captures: Captures

    def has(self, name: str, row: int) -> bool:
        return self.captures.tensors[name][row] is not None

    def read(self, name: str, row: int) -> Array:
        tensor = self.captures.tensors[name][row]
        assert tensor is not None
        return tensor.read()


def detections_by_size(detector: Detector, captures: Captures, sizes: Array) -> Iterator[tuple[Array, Detections]]:
    """Yield the rows of each height and width, and their objects. One search cuts boxes off at one size."""
    for size in np.unique(sizes, axis=0):
        rows = np.flatnonzero((sizes == size).all(axis=1))
        some = captures if len(rows) == len(captures) else captures.take(rows.tolist())
        yield rows, detector.find(some.records, _Masks(some), tuple(size.tolist()) if size.all() else None)


def by_capture(found: Detections) -> list[Array]:
    """For each capture of a search, the places of its objects."""
    order = np.argsort(found.owners, kind="stable")
    return np.split(order, found.owners[order].searchsorted(np.arange(1, len(found.search.records))))


class FrameSizes:
    """Finds the size of the frame that a column refers to: its camera's, or else that of an image. It decodes none."""

    def __init__(self, schema: Schema, column: Column) -> None:
        own = [each for each in schema.values() if links.share_a_camera(column, each)]
        cameras = [each for each in own if each.kind == kinds.CAMERA]
        self._camera = cameras[0] if len(cameras) == 1 else None
        self._image = next((each for kind in _FRAMED for each in own if each.kind == kind and each.dims), None)
        varies = self._image and None in self._image.shape
        self.columns = [each.name for each in (self._camera, self._image if varies else None) if each]
        """Those that `of` needs."""

    def of(self, captures: Captures) -> Array:
        """Each capture's height and width, as (N, 2). Zeros where nothing gives them."""
        sizes = np.zeros((len(captures), 2), np.int64)
        if self._camera:
            cameras = captures.records[self._camera.name].combine_chunks()
            sizes[:] = np.nan_to_num(np.array([numbers(cameras, side) for side in _SIDES], float).T)
        if image := self._image:
            tensors = captures.tensors.get(image.name) if None in image.shape else None
            for row in np.flatnonzero(sizes.min(axis=1) <= 0).tolist():
                shape = (tensors[row] or image if tensors else image).shape
                sizes[row] = [shape[image.dims.index(side)] or 0 for side in _SIDES]
        return np.where(sizes.min(axis=1, keepdims=True) > 0, sizes, 0)


def frames_of(schema: Schema, captures: Captures) -> Sequence[Frame]:
    """The captures as exports see them, so that depth and classes mean here what they mean there."""
    keys = captures.records.select(KEYS).to_pylist()
    return [Frame(Row(schema, captures, row), key, "", "") for row, key in enumerate(keys)]
