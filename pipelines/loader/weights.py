"""The weight of each capture: as the user gave it, or from the classes that the capture shows."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.errors import ArgumentError, ArgumentTypeError
from gtpipe.perception.labels.objects import Objects
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Captures
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column, Schema
from gtpipe.pipelines.backends.cpu import serial_runner
from gtpipe.pipelines.loader.preparing import Opened, make_plan
from gtpipe.pipelines.plan.pipeline import Pipeline
from gtpipe.pipelines.runtime.runner import naming_unreadable

WeightsLike = Literal["class"] | npt.ArrayLike | Sequence[npt.ArrayLike]

# A capture's classes come from the first of these kinds that it has. A semantic mask is the only one to be decoded.
_CLASSED = kinds.BOXES2D, kinds.INSTANCES, kinds.BOXES3D, kinds.KEYPOINTS, kinds.INTEGER, kinds.SEMANTIC
_ROWS_AT_ONCE = 1024


def given_weights(typed: object, opened: Opened) -> Array:
    """Check the user's array, or list with one for each source. Returns a weight for each row of the split."""
    given, in_split = opened.given, opened.in_split
    if isinstance(typed, list | tuple) and len(typed) == len(opened.members) and all(map(_is_array, typed)):
        weights = np.empty(len(given))
        for at, (values, places) in enumerate(zip(typed, opened.members, strict=True)):
            weights[places] = _numbers(f"weights[{at}]", values, {len(places): f"src[{at}]"})
        return np.asarray(weights[in_split])
    weights = _numbers("weights", typed, {len(in_split): "the split", len(given): "'src'"})
    if not np.array_equal(np.concatenate(opened.members), np.arange(len(given))):
        raise ArgumentError(
            "One array of 'weights' could follow the list 'src' or its merge, whose rows are in another order. Give a "
            "list with an array for each source, or pass gtpipe.open(src) in place of the list."
        )
    return weights if len(weights) == len(in_split) else np.asarray(weights[in_split])


def _is_array(value: object) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str) and getattr(value, "ndim", 1) > 0


def _numbers(name: str, typed: object, lengths: dict[int, str]) -> Array:
    """Copy an array of weights, which must have one of these lengths."""
    try:
        values = np.asarray(typed)
    except (TypeError, ValueError, RuntimeError):  # as for a ragged list, or a tensor on a GPU
        values = np.array(None)
    if values.ndim != 1 or values.dtype.kind not in "biuf":
        raise ArgumentTypeError(
            f"'{name}' must be 'class', a number for each row, or a list of such arrays with one for each source, "
            f"not {typed!r:.80}."
        )
    if len(values) not in lengths:
        wanted = " or ".join(f"the {length:,} rows of {what}" for length, what in lengths.items())
        raise ArgumentError(f"'{name}' has {len(values):,} numbers, and needs one for each of {wanted}.")
    if len(bad := np.flatnonzero(~(np.isfinite(values) & (values >= 0)))):
        raise ArgumentError(f"'{name}' has {values[bad[0]]} for row {bad[0]}. A weight is a finite number, 0 or more.")
    return values.astype(float)


def class_weights(pairs: Array, sources: Array, is_left: Array | bool) -> Array:
    """Give each class of a source the same total weight, and divide that among the captures which show it.

    `pairs` is what `classes_shown` returns. A capture that shows no class gets the mean of the others' weights.
    """
    weights = np.ones(len(sources))
    for source in np.unique(sources).tolist():
        places, classes = pairs[:, (is_left & (sources == source))[pairs[0]]]
        sums = np.bincount(places, 1 / np.bincount(classes)[classes], len(sources))
        if len(classed := np.flatnonzero(sums)):
            weights[classed] = sums[classed] / sums[classed].mean()
    return weights


def classes_shown(opened: Opened, rows: Array, pipeline: Pipeline) -> Array:
    """Find each pair of a place in `rows` and a class that its capture shows, as an array of (2, pairs).

    Only the steps that rename or remove whole classes are applied, so the result holds for every epoch.
    """
    steps = Pipeline([part for step in pipeline.steps if (part := step.for_classes())], origin=pipeline.origin)
    columns = _classed_columns(make_plan(steps, opened.subset, []).offered)
    plan = make_plan(steps, opened.subset, [column.name for column in columns])
    runner, numbers, pairs = serial_runner(opened.subset.whole, plan), dict[str, int](), [np.empty((2, 0), np.int32)]
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        if captures := runner.run(rows[start : start + _ROWS_AT_ONCE].tolist()):
            shown = _names_shown(captures, columns).drop_null().group_by(["row", "name"], use_threads=False)
            found = shown.aggregate([]).combine_chunks()
            names = pc.unique(found["name"])
            own = np.array([numbers.setdefault(name, len(numbers)) for name in names.to_pylist()], np.int32)
            places, classes = found["row"].to_numpy() + start, own[pc.index_in(found["name"], names).to_numpy()]
            pairs.append(np.array([places, classes], np.int32))
    return np.concatenate(pairs, axis=1)


def _classed_columns(schema: Schema) -> list[Column]:
    columns = [each for each in schema.of_kind(*_CLASSED) if each.labels or each.kind in kinds.OBJECT_LISTS]
    if not columns:
        raise ArgumentError(
            "`weights='class'` needs boxes, an instance list, keypoints, a semantic mask or an integer column with "
            "labels, and the source has none. Give an array with a weight for each row."
        )
    return [each for each in columns if not each.is_tensor] or columns


def _names_shown(captures: Captures, columns: Sequence[Column]) -> pa.Table:
    """A table with the `row` and the class `name` of each object."""
    tables, is_known = [], np.zeros(len(captures), bool)
    for kind in _CLASSED:
        is_open = ~is_known
        for column in (each for each in columns if each.kind == kind):
            rows, names, has_value = _names_in(captures, column)
            tables.append(pa.table({"row": rows.astype(np.int64), "name": names}).filter(is_open[rows]))
            is_known |= has_value
    return pa.concat_tables(tables)


def _names_in(captures: Captures, column: Column) -> tuple[Array, pa.Array, Array]:
    """The row and the class name of each thing in a column, and which rows have a value."""
    if column.kind in kinds.OBJECT_LISTS:
        objects = Objects.of(captures.records[column.name])
        return objects.owners, objects.names(column), ~objects.is_null
    ids: list[list[int]]
    if column.is_tensor:
        with naming_unreadable(captures):
            ids = [np.unique(mask.read()).tolist() if mask else [] for mask in captures.tensors[column.name]]
    else:
        ids = [[] if value is None else [value] for value in captures.records[column.name].to_pylist()]
    names, lengths = [column.labels.get(id_) for own in ids for id_ in own], np.array(list(map(len, ids)))
    return np.repeat(np.arange(len(ids)), lengths), pa.array(names, pa.string()), lengths > 0
