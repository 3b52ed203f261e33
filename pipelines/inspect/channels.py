"""The mean and the standard deviation of each colour channel, over all the pixels of a source."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gtpipe.errors import ArgumentError, DataError
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Progress, Source
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.image_values import full_scale, is_colorized
from gtpipe.perception.model.schema import Column, Schema
from gtpipe.perception.views.subset import Subset
from gtpipe.pipelines.runtime.resources import captures_at_once, worker_count
from gtpipe.pipelines.runtime.runner import bytes_per_capture, naming_unreadable
from gtpipe.pipelines.runtime.threads import ThreadPool

_ROWS_AT_ONCE = 16
_DIGITS = 6


class _Sums(NamedTuple):
    """Over one image: its number of pixels, and for each channel the sum of the values and of their squares."""

    column: str
    pixels: int
    sums: Array


def color_images(schema: Schema) -> list[Column]:
    """The columns that hold what a camera saw."""
    return [each for each in schema.of_kind(kinds.RGB, kinds.IMAGE) if each.dims and not is_colorized(each)]


def channel_statistics(subset: Subset, progress: Progress | None) -> dict[str, dict[str, list[float]]]:
    """For each image column that some capture has, the `mean` and the `std` that the step `normalize` takes."""
    if not (columns := color_images(subset.schema)):
        raise ArgumentError(
            "`channels=True` needs an image, and the source has none. To make one of a tensor, open or convert the "
            "source with a kind for it, such as `kinds={'photo': 'rgb'}`."
        )
    schema, rows = Schema(columns), subset.row_array()
    parts = [rows[start : start + _ROWS_AT_ONCE].tolist() for start in range(0, len(rows), _ROWS_AT_ONCE)]
    totals: dict[str, _Sums] = {}
    with ThreadPool(1, captures_at_once(worker_count(None), bytes_per_capture(schema))) as pool:
        for done, images in enumerate(pool.ahead(functools.partial(_sums_of_rows, subset.whole, columns), parts), 1):
            for name, pixels, sums in images:
                held = totals.get(name, _Sums(name, 0, np.zeros_like(sums)))
                if held.sums.shape != sums.shape:
                    raise DataError(f"The images of '{name}' differ in their number of channels. Take them apart.")
                totals[name] = _Sums(name, held.pixels + pixels, held.sums + sums)
            if progress:
                progress("Reading images", min(done * _ROWS_AT_ONCE, len(rows)), len(rows))
    return {each.name: _mean_and_std(totals[each.name], each) for each in columns if each.name in totals}


def _sums_of_rows(source: Source, columns: Sequence[Column], rows: list[int]) -> list[_Sums]:
    captures = source.read(rows, [column.name for column in columns])
    with naming_unreadable(captures):
        images = ((each, image.read()) for each in columns for image in captures.tensors[each.name] if image)
        found = [_sums(column, values) for column, values in images if values.size]
    if broken := [each.column for each in found if not np.isfinite(each.sums).all()]:
        raise DataError(
            f"'{broken[0]}' has values that are not finite, so it has no mean. `gtpipe validate` finds them."
        )
    return found


def _sums(column: Column, values: Array) -> _Sums:
    values = np.moveaxis(values, 0, 2) if column.dims == kinds.CHANNELS_FIRST else np.atleast_3d(values)
    height, width, channels = values.shape
    # Down the columns first, since NumPy is slow along an axis as short as the channels.
    lines = values.reshape(height, -1)
    sums = lines.sum(axis=0, dtype=float), np.einsum("ij,ij->j", lines, lines, dtype=float)
    return _Sums(column.name, height * width, np.reshape(sums, (2, width, channels)).sum(axis=1))


def _mean_and_std(total: _Sums, column: Column) -> dict[str, list[float]]:
    """As shares of white, or as the values go where nothing says what white is."""
    (mean, squares), white = total.sums / total.pixels, full_scale(column) or 1
    std = np.sqrt(np.maximum(squares - mean**2, 0))
    return {"mean": (mean / white).round(_DIGITS).tolist(), "std": (std / white).round(_DIGITS).tolist()}
