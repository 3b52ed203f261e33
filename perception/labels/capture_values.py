"""A typed column for each value in the captures' metrics, and for the length of each list of objects.

Finding these means parsing every capture's JSON, so a dataset stores them with each shard.
"""

import functools
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.errors import DataError
from gtpipe.perception.io.limits import MAX_COLUMNS
from gtpipe.perception.io.source_files import printable
from gtpipe.perception.labels.metric_values import values_in
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import CaptureValues, Source, Wanted
from gtpipe.perception.model.column_names import METRICS
from gtpipe.perception.model.distributed_map import chunks, distributed_map
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Schema
from gtpipe.perception.model.values import taken_from

Part = tuple[int, CaptureValues]
"""A number of consecutive captures, and their values."""

_ROWS_AT_ONCE = 1024
_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}


def length_of(column: str) -> str:
    """Name the lengths of a list of objects among the values. No metric has such a name."""
    return f"len({column})"


def origin_of(name: str) -> str:
    """Find the column that the values of this name come from."""
    return name[4:-1] if name.startswith("len(") else METRICS


def columns_with_values(schema: Schema) -> list[str]:
    """Name the lists of objects, and `metrics` if there is such a column."""
    metrics = [each for each in schema.of_kind(kinds.JSON) if each.name == METRICS]
    return [each.name for each in (*schema.of_kind(*kinds.OBJECT_LISTS), *metrics)]


def capture_values(source: Source, columns: Sequence[str], wanted: Wanted = None) -> CaptureValues:
    """Return the values of all rows that come from these columns: as they are stored, or else by reading the rows."""
    stored = source.stored_values(columns, wanted) if columns else {}
    if stored is not None:
        return stored
    parts = chunks(range(len(source)), len(source), _ROWS_AT_ONCE)
    return joined(distributed_map(functools.partial(_read, source, columns, wanted), parts))


def _read(source: Source, columns: Sequence[str], wanted: Wanted, rows: list[int]) -> Part:
    return len(rows), values_of(source.read(rows, columns).records, columns, wanted)


def values_of(records: pa.Table, columns: Sequence[str], wanted: Wanted = None) -> CaptureValues:
    """Work out the values that come from these columns of a table."""
    values: CaptureValues = {}
    for column in columns:
        if pa.types.is_list(records[column].type):
            values[length_of(column)] = pc.list_value_length(records[column]).cast(pa.int64())
        else:
            values |= _metric_columns(records[column].to_pylist(), wanted)
    return values


def _metric_columns(texts: Sequence[str | None], wanted: Wanted) -> CaptureValues:
    found: dict[str, list[Any]] = defaultdict(lambda: [None] * len(texts))
    for row, text in enumerate(texts):
        try:
            for name, values in values_in(text).items() if text else ():
                found[name][row] = None if values == [None] else values
        except (ValueError, RecursionError) as error:
            raise DataError(f"A value of '{METRICS}' is not valid JSON ({error}). Leave the column out.") from None
        _check_count(len(found))
    return {name: _typed(rows) if wanted is None or name in wanted else None for name, rows in found.items()}


def _check_count(names: int) -> None:
    if names > MAX_COLUMNS:
        raise DataError(
            f"The captures' metrics have more than {MAX_COLUMNS:,} different names, too many for a table. "
            f"Open the dataset without the column '{METRICS}'."
        )


def _typed(rows: Sequence[list[Any] | None]) -> pa.ChunkedArray:
    """Make a column of each row's values. It holds lists if any row has several."""
    lengths = np.array([len(row or ()) for row in rows])
    if lengths.max() <= 1:
        return pa.chunked_array([_array([row and row[0] for row in rows])])
    flat, offsets = [value for row in rows for value in row or ()], np.append(0, lengths.cumsum())
    return pa.chunked_array([pa.ListArray.from_arrays(offsets, _array(flat), mask=pa.array(lengths == 0))])


def _array(values: list[Any]) -> pa.Array:
    kind = _common([_TYPES[each] for each in set(map(type, values)) - {type(None)}])
    try:
        return pa.array(values, kind)
    except (pa.ArrowException, OverflowError, UnicodeError):  # mixed types, huge integers, half a surrogate pair
        texts = pa.array([None if value is None else _text(value) for value in values], pa.string())
        return texts if kind == pa.string() else texts.cast(pa.float64())


def _text(value: Any) -> str:
    """Spell a value as Arrow does when it makes strings of a whole column."""
    if type(value) is float:
        return str(pa.scalar(value, pa.float64()).cast(pa.string()).as_py())
    return printable(value) if type(value) is str else json.dumps(value)


def _common(types: Iterable[pa.DataType]) -> pa.DataType:
    """Find the type for all of these. Integers go with floats, one value with a list, and any other mix is strings."""
    distinct = set(types) - {pa.null()}
    if len(distinct) < 2:
        return next(iter(distinct), pa.null())
    if any(map(pa.types.is_list, distinct)):
        return pa.list_(_common(each.value_type if pa.types.is_list(each) else each for each in distinct))
    return pa.float64() if distinct == {pa.int64(), pa.float64()} else pa.string()


def joined(parts: Iterable[Part]) -> CaptureValues:
    """Put values end to end. A part that lacks a name has nulls for it."""
    listed, names = [], dict[str, bool]()
    for rows, values in parts:
        listed.append((rows, values))
        names |= {name: column is not None for name, column in values.items()}
        _check_count(len(names))
    return {name: _joined_column(listed, name) if is_read else None for name, is_read in names.items()}


def _joined_column(parts: Sequence[Part], name: str) -> pa.ChunkedArray:
    pieces = [values.get(name, pa.chunked_array([pa.nulls(rows)])) for rows, values in parts]
    arrays = [array for piece in pieces if piece is not None for array in piece.chunks]
    kind = _common(piece.type for piece in pieces if piece is not None)
    return pa.chunked_array([_cast(array, kind) for array in arrays], kind)


def _cast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    if array.type == kind:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), kind)
    if pa.types.is_list(kind) and not pa.types.is_list(array.type):
        array = pa.ListArray.from_arrays(np.arange(len(array) + 1), array, mask=array.is_null())
    return array.cast(kind, safe=False)


def taken(values: CaptureValues, rows: range | Array) -> CaptureValues:
    """Return the values of these rows."""
    return {name: None if column is None else taken_from(column, rows) for name, column in values.items()}
