"""A source made of one dict for each capture. It is all that most readers need."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.errors import DataError, OutOfRangeError
from gtpipe.perception.io.limits import MAX_COLUMNS
from gtpipe.perception.io.source_files import fingerprint_of
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Captures, Key, Source
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.location import Location
from gtpipe.perception.model.provenance import BY_PLACE_KEY
from gtpipe.perception.model.schema import KEY_COLUMNS, KEYS, Column, Schema, match_name
from gtpipe.perception.model.tensor_column import LazyTensor, TensorColumn
from gtpipe.perception.readers.common.inference import Inference, TypedTensor, scalar
from gtpipe.perception.readers.common.object_ids import complete_ids
from gtpipe.perception.views.declarations import Kinds, LabelTables


class RecordSource(Source):
    """Captures whose records are held in memory, and whose tensors are read when they are asked for.

    Rows are put in key order, objects get the ids that they lack, and each column is described by its values.

    Args:
        format: the format's name, as `gtpipe info` shows it.
        run: the run of rows that have none. Without the other keys, each row is a sequence of its own.
        rows: for each capture, its values by column. A value is None, JSON (such as a list of dicts for boxes), or a
            tensor: a `TypedTensor`, or in a column that is `declared` with its kind any `LazyTensor`.
        declared: the kinds of columns whose names do not say it.
        labels: label tables, from which objects that have only a label get its id.
        files: the files and folders that were read. With them, an interrupted conversion can resume.
    """

    def __init__(
        self,
        format: str,
        run: str,
        rows: Iterable[Mapping[str, Any]],
        declared: Kinds | None = None,
        labels: LabelTables | None = None,
        files: Sequence[Location] = (),
    ) -> None:
        self.format, self._run, self._files = format, run, files
        listed = list(rows)
        names, count = dict.fromkeys(itertools.chain.from_iterable(listed)), len(listed)
        if len(names) > MAX_COLUMNS:
            raise DataError(f"{run} has more than {MAX_COLUMNS:,} columns. Give rows the same names.")
        values = {name: [row.get(name) for row in listed] for name in names}
        self.provenance = [{"format": format, "run": run, **({} if "sequence" in values else {BY_PLACE_KEY: True})}]
        declared = by_column_name(declared or {}, [*KEYS, *values])
        inference = Inference(run, declared)
        defaults: dict[str, list[Any]] = {"run": [run] * count, "step": [0] * count, "sensor": [""] * count}
        defaults["sequence"] = list(range(count))
        keys = {each.name: _keys(inference, each, values.pop(each.name, defaults[each.name])) for each in KEY_COLUMNS}
        # A step can cut a capture into several rows, which a further key tells apart. A merge can leave it null.
        further = {
            name: _keys(inference, column, values[name])
            for name, column in declared.items()
            if isinstance(column, Column) and column.kind in kinds.KEYS and name in values
        }
        self._order = _key_order(pa.table(keys | further))
        complete_ids(inference, values, by_column_name(labels or {}, values))

        columns = [inference.column(name, own) for name, own in values.items()]
        self.schema, self.notes = Schema(column for column, _ in columns), inference.notes
        self._records = pa.table(keys | {column.name: own for column, own in columns if not column.is_tensor})
        self._tensors = {column.name: own for column, own in columns if column.is_tensor}

    def __len__(self) -> int:
        return len(self._order)

    def read(self, rows: Sequence[int], columns: Sequence[str]) -> Captures:
        if outside := [row for row in rows if not 0 <= row < len(self)]:
            raise OutOfRangeError(f"There is no row {outside[0]}: {self._run} has {len(self):,}.")
        schema, places = self.schema.select(columns), self._order[np.asarray(rows, np.int64)]
        tensors = {
            name: [self._tensors[name][at] for at in places.tolist()] for name in schema if name in self._tensors
        }
        return Captures(
            self._records.select(schema.records_schema().names).take(places),
            {name: TensorColumn.of(list(map(_lazy, own))) for name, own in tensors.items()},
        )

    def fingerprint(self) -> str | None:
        return fingerprint_of(self._files) if self._files else None


def _lazy(tensor: TypedTensor | LazyTensor | None) -> LazyTensor | None:
    return LazyTensor.loading(tensor.shape, tensor.read) if isinstance(tensor, TypedTensor) else tensor


def by_column_name(option: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Return a user's option with its column names spelled as in `names`."""
    return {match_name(typed, names) or typed: each for typed, each in option.items()}


def _keys(inference: Inference, column: Column, values: list[Any]) -> pa.Array:
    values = list(map(scalar, values))
    wanted = str if column.kind == kinds.TEXT_KEY else int
    for row, value in enumerate(values):
        if type(value) is not wanted and (value is not None or column.name in KEYS):
            got = "a tensor" if isinstance(value, TypedTensor) else f"{value!r:.60}"
            raise DataError(
                f"{inference.run}, row {row}: '{column.name}' is part of a row's key and must be "
                f"{'a string' if wanted is str else 'an integer'}, not {got}. Correct it, or rename the column."
            )
    return inference.array(column.name, values, column.kind)


def _key_order(keys: pa.Table) -> Array:
    """Return the row numbers in the order of their keys. Raises DataError if two rows have one key."""
    counts = keys.group_by(keys.column_names, use_threads=False).aggregate([([], "count_all")])
    if len(counts) < len(keys):
        repeated = counts.filter(pc.field("count_all") > 1).select(KEYS).slice(0, 1).to_pylist()[0]
        raise DataError(f"Several rows have the key {Key(**repeated)}. Give each its own sequence, step or sensor.")
    return np.asarray(pc.sort_indices(keys, [(name, "ascending") for name in keys.column_names]))
