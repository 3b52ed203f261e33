"""The photos of the `background` step: which of them a capture may get, and cutting a window out of one."""

import dataclasses
import os
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from gtpipe.errors import ArgumentError, DataError
from gtpipe.perception.dataset import Dataset, SourceLike, find_sources
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array, ElementType
from gtpipe.perception.model.schema import only
from gtpipe.perception.model.tensor_column import LazyTensor, TensorColumn
from gtpipe.perception.views.splits import SPLIT, TRAIN, has_splits, splits_of
from gtpipe.perception.views.subset import Subset
from gtpipe.pipelines.trace.rng import bits, whole_numbers
from gtpipe.pipelines.trace.stacks import on_canvases

# Of photos that are not split, one in this many is kept for the captures that are not for training.
_HELD_OUT_EVERY = 5
_OTHERS = ""  # no split has this name
_MOST_TRIES = 256
_BLANK = LazyTensor.of(np.zeros((1, 1, 3), np.uint8))


class Photos:
    """The images of any source."""

    def __init__(self, src: SourceLike) -> None:
        sources = find_sources(src)
        subset = sources.open(warn=True)
        self.paths, self._source, self._rows = sources.paths, subset.whole, np.unique(subset.row_array())
        images = [each for each in subset.schema.of_kind(kinds.RGB) if each.element_type is ElementType.BYTE]
        images = [each for each in images if each.dims[2:] == (kinds.CHANNEL,) and each.shape[2] == 3]
        image = only(images, "Open the photos with `columns=` that names one of them.")
        if image is None or not len(subset):
            raise ArgumentError(f"{self!r} has no RGB image. Give a folder of photos, or a dataset that has some.")
        self._image = image.name
        keys = Subset(self._source, self._rows).records(
            self._source.schema.select([SPLIT] * has_splits(self._source.schema))
        )
        self._pools = _pools(self._rows, keys)

    def __repr__(self) -> str:
        """What a dataset's provenance says of them. It names no folder above theirs."""
        return f"{', '.join(path.name for path in self.paths) or 'The source'} ({len(self._rows):,} captures)"

    def fingerprint(self) -> str | None:
        """A string that changes with the photos' files, or with the choice among them. None if they have no files."""
        files = self._source.fingerprint()
        return files and files + xxhash.xxh3_128_hexdigest(self._rows.tobytes())

    def drawn(self, draws: Array, splits: pa.Array | None) -> list[LazyTensor]:
        """A photo for each draw. `splits` are those of the captures, if they have any."""
        names = [None] * len(draws) if splits is None else splits_of(pa.table({SPLIT: splits})).to_pylist()
        pools = [self._pools.get(name, self._pools[_OTHERS]) for name in names]
        numbers = whole_numbers(draws)
        found: dict[int, LazyTensor] = {}
        for attempt in range(_MOST_TRIES):
            waiting = [at for at in range(len(draws)) if at not in found]
            picks = zip(waiting, bits(numbers[waiting], (attempt,), 1)[:, 0].tolist(), strict=True)
            rows = [int(pools[at][pick % len(pools[at])]) for at, pick in picks]
            images = self._source.read(rows, [self._image]).tensors[self._image]
            found |= {at: image for at, image in zip(waiting, images, strict=True) if image and all(image.shape)}
            if len(found) == len(draws):
                return [found[at] for at in range(len(draws))]
        raise DataError(f"Hardly any capture of {self!r} has an image. Choose those that have one.")


def _pools(rows: Array, keys: pa.Table) -> dict[str | None, Array]:
    """The photos for each split, for `_OTHERS`, and under None for captures that have no split.

    If there are two or more, those for training serve no other split.
    """
    splits = splits_of(keys)
    named = {name: rows[np.asarray(pc.equal(splits, name))] for name in pc.unique(splits).to_pylist()}
    if TRAIN in named and len(named) > 1:
        return {**named, None: named[TRAIN], _OTHERS: np.setdiff1d(rows, named[TRAIN])}
    # By a hash of the sequence, so that copies of a photo stay together, and a new photo moves no other.
    lots = bits(np.asarray(keys["sequence"]).astype(np.uint64), (), 1)[:, 0]
    lots = lots if (lots != lots[0]).any() else bits(rows.astype(np.uint64), (), 1)[:, 0]
    limit = max(np.uint64(2**64 // _HELD_OUT_EVERY), lots.min())
    is_held_out = (lots <= limit) & (lots < lots.max())
    return {None: rows, TRAIN: rows[~is_held_out], _OTHERS: rows[is_held_out] if is_held_out.any() else rows}


@dataclasses.dataclass(frozen=True)
class SourceOfPhotos:
    """The annotation rule of a setting that names photos. It opens them."""

    def describe(self, plural: bool) -> str:
        return "a path, a dataset or a list of these"

    def accept(self, given: Any) -> Photos | None:
        if isinstance(given, Photos):
            return given
        items = given if isinstance(given, list | tuple) else [given]
        return Photos(items) if all(isinstance(each, str | os.PathLike | Dataset) for each in items) else None


class Windows(NamedTuple):
    """A part of a photo for each capture."""

    canvases: TensorColumn
    scales: Array
    """(N, 2): from the frame's coordinates to the window's."""


def windows_of(photos: list[LazyTensor], frames: Array, zooms: Array, places: Array, is_wanted: Array) -> Windows:
    """Choose windows with the frames' proportions. At a zoom of 1 a window is as large as its photo allows.

    `places` run from 0 to 1, across and down. A photo that is not wanted is never decoded.
    """
    sizes = np.array([photo.shape[1::-1] for photo in photos])
    extents = frames * (sizes / frames).min(axis=1, keepdims=True) / zooms[:, None]
    # Interpolation would skip pixels of a window that is over twice as large as the frame, so those are averaged first.
    factors = np.maximum(extents[:, :1] // frames[:, :1], 1).astype(int)
    reduced = np.clip(np.rint(extents / factors).astype(int), 1, sizes // factors)
    corners = (places * (sizes - reduced * factors + 1)).astype(int)
    rows = zip(photos, is_wanted, corners.tolist(), reduced.tolist(), factors[:, 0].tolist(), strict=True)
    windows = [_window(photo, *rest) if wanted else _BLANK for photo, wanted, *rest in rows]
    return Windows(on_canvases(windows, np.dtype(np.uint8)), reduced / frames)


def _window(photo: LazyTensor, corner: list[int], size: list[int], factor: int) -> LazyTensor:
    (left, top), (width, height) = corner, size

    def load() -> Array:
        from PIL import Image  # it is slow to import

        pixels = photo.read()[top : top + height * factor, left : left + width * factor]
        return pixels if factor == 1 else np.asarray(Image.fromarray(pixels).reduce(factor))

    return LazyTensor((height, width, 3), lambda out: load())
