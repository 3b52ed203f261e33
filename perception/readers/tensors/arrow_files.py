"""Arrow IPC and Parquet files whose columns hold tensors: Arrow's tensor types, lists of numbers, or bytes."""

import json
import math
import os
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gtpipe.perception.io.cache import ByteCache
from gtpipe.perception.io.limits import MAX_TENSOR_BYTES
from gtpipe.perception.io.locations import local_path
from gtpipe.perception.io.source_files import Damage, reading
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.location import Location
from gtpipe.perception.readers.common.inference import TypedTensor
from gtpipe.perception.readers.tensors.parsing import check_row_count, parsing

_VARIABLE_SHAPE = "arrow.variable_shape_tensor"
_LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType
_BINARIES = pa.types.is_binary, pa.types.is_large_binary, pa.types.is_fixed_size_binary


class _Loaded(NamedTuple):
    tensors: list[Array | None]
    nbytes: int


class _NoTensor(Exception):
    """A column of lists turns out to be ragged, or to have holes."""


_ERRORS = pa.ArrowException, OSError, ValueError, TypeError, OverflowError, LookupError, StopIteration, _NoTensor
_parsing = partial(parsing, "an Arrow or Parquet", _ERRORS)


def rows_in(path: Location, cache: ByteCache) -> list[dict[str, Any]]:
    """Return a file's rows. Lists of numbers that do not all make tensors, such as polygons, are JSON."""
    plain: set[str] = set()
    with _parsing():
        while True:
            try:
                return _rows(path, cache, plain)
            except _NoTensor as found:
                plain.update(found.args)


def _rows(path: Location, cache: ByteCache, plain: set[str]) -> list[dict[str, Any]]:
    """Look at every value once, a row group at a time. Tensors are read again when they are asked for.

    The columns in `plain` are not taken for tensors.
    """
    rows: list[dict[str, Any]] = []
    for number, group in enumerate(_groups(path)):
        if len(set(group.column_names)) < group.num_columns:
            raise Damage("two of its columns have the same name")
        check_row_count(len(rows) + len(group))
        columns = {}
        for name, column in zip(group.column_names, group.columns, strict=True):
            if name in plain or not _holds_tensors(column.type):
                columns[name] = _plain_values(column)
                continue
            columns[name] = [
                None if each is None else TypedTensor(each.dtype, each.shape, _tensor, path, cache, number, name, row)
                for row, each in enumerate(_tensors(column, name))
            ]
        rows += [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return rows


def _groups(path: Location, first: int = 0, columns: list[str] | None = None) -> Iterator[pa.Table]:
    """Yield the row groups from number `first` on, with these columns or all."""
    local = local_path(path)
    with pa.memory_map(os.fsencode(local)) if local else pa.PythonFile(path.open("rb"), "r") as file:
        magic = file.read_at(6, 0)
        if magic.startswith(b"PAR1"):
            parquet = pq.ParquetFile(file, page_checksum_verification=True)
            if columns is None:
                _check_claims(parquet.metadata)
            groups = (
                parquet.read_row_group(at, columns, use_threads=False) for at in range(first, parquet.num_row_groups)
            )
        elif magic == b"ARROW1":
            batches = pa.ipc.open_file(file)
            groups = (pa.table(batches.get_batch(at)) for at in range(first, batches.num_record_batches))
        else:
            file.seek(0)
            groups = (pa.table(batch) for at, batch in enumerate(pa.ipc.open_stream(file)) if at >= first)
        for group in groups:
            # A field of a struct is asked for as "struct.field".
            wanted = [name for name in group.column_names if any(each.startswith(name) for each in columns or ())]
            group = group.select(wanted) if columns else group
            group.validate(full=True)  # Arrow trusts a file's offsets
            yield _with_bytes_apart(group)


def _with_bytes_apart(group: pa.Table) -> pa.Table:
    """Give each field of a struct with bytes, such as Hugging Face's image, a column: JSON cannot hold bytes."""
    parts = [group.select([at]) for at in range(group.num_columns)]
    parts = [part.flatten() if _has_bytes(part.schema[0].type) else part for part in parts]
    return pa.table([each for part in parts for each in part.columns], [n for part in parts for n in part.column_names])


def _has_bytes(arrow_type: pa.DataType) -> bool:
    return isinstance(arrow_type, pa.StructType) and any(test(each.type) for each in arrow_type for test in _BINARIES)


def _check_claims(metadata: pq.FileMetaData) -> None:
    """Refuse a file that would exhaust memory. A few bytes of Parquet can stand for billions of values."""
    check_row_count(metadata.num_rows)
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for leaf in map(group.column, range(group.num_columns)):
            if leaf.num_values > max(group.num_rows, 1) * MAX_TENSOR_BYTES:
                raise Damage(f"the tensors of '{leaf.path_in_schema}' are past the limit of 2 GiB")


def _tensor(path: Location, cache: ByteCache, group: int, name: str, row: int) -> Array:
    with reading(path), _parsing():
        tensor = cache.get((path, group, name), partial(_load, path, group, name)).tensors[row]
        if tensor is None:
            raise ValueError("it has changed since it was opened")
        return tensor


def _load(path: Location, group: int, name: str) -> _Loaded:
    column = next(_groups(path, group, [name]))[name]
    return _Loaded(list(_tensors(column, name)), column.nbytes)


def _holds_tensors(arrow_type: pa.DataType) -> bool:
    if isinstance(arrow_type, pa.BaseExtensionType):
        return bool(arrow_type.extension_name == _VARIABLE_SHAPE) or _holds_tensors(arrow_type.storage_type)
    if not isinstance(arrow_type, _LISTS):
        return any(test(arrow_type) for test in _BINARIES)
    while isinstance(arrow_type, _LISTS):
        arrow_type = arrow_type.value_type
    return bool(pa.types.is_integer(arrow_type) or pa.types.is_floating(arrow_type) or pa.types.is_boolean(arrow_type))


def _plain_values(column: pa.ChunkedArray) -> list[Any]:
    """Return a column's values as JSON. Dates, times and decimals become strings."""
    is_string = pa.types.is_temporal(column.type) or pa.types.is_decimal(column.type)
    if pa.types.is_duration(column.type):
        return [None if count is None else f"{count} {column.type.unit}" for count in column.cast("int64").to_pylist()]
    values: list[Any] = (column.cast(pa.string()) if is_string else column).to_pylist()
    return values


def _tensors(column: pa.ChunkedArray, name: str) -> Iterator[Array | None]:
    for chunk in column.chunks:
        for scalar in chunk.storage if isinstance(chunk, pa.ExtensionArray) else chunk:
            yield _as_tensor(scalar, column.type, name) if scalar.is_valid else None


def _as_tensor(scalar: pa.Scalar, arrow_type: pa.DataType, name: str) -> Array:
    """Return one value as an array. Raises _NoTensor for a list that is ragged or has holes."""
    if isinstance(scalar, pa.BinaryScalar):
        return np.frombuffer(scalar.as_buffer(), np.uint8)
    if isinstance(arrow_type, pa.FixedShapeTensorType):
        values, shape, order = scalar.values, arrow_type.shape, arrow_type.permutation
    elif isinstance(scalar, pa.StructScalar):
        # pyarrow shows this type's parameters only in its string form.
        stated = re.search(r"permutation=(\[[\d, ]+\])", str(arrow_type))
        values, shape, order = scalar["data"].values, scalar["shape"].as_py(), stated and json.loads(stated[1])
    else:
        values, shape, order = scalar.values, [len(scalar.values)], None
        while isinstance(values.type, _LISTS):
            lengths = set(values.value_lengths().to_pylist())
            if len(lengths) > 1 or None in lengths:
                raise _NoTensor(name)
            values, shape = values.flatten(), [*shape, lengths.pop() if lengths else 0]
        if values.null_count or values.type == pa.uint64():
            raise _NoTensor(name)
    if values is None or values.null_count or len(values) != math.prod(shape):
        raise Damage(f"a tensor of '{name}' has null elements, or not as many as its shape says")
    tensor: Array = values.to_numpy(zero_copy_only=False).reshape(shape).transpose(order or range(len(shape)))
    return tensor
