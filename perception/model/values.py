"""Converting Arrow values to Python and NumPy, and back."""

import json
from typing import Any

import numpy as np
import pyarrow as pa

from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column

NUMBER_TYPES = {pa.from_numpy_dtype(code).id: np.dtype(code) for code in np.typecodes["AllInteger"] + "fd"}
"""NumPy's type for the id of each of Arrow's number types."""


def python_value(column: Column, scalar: pa.Scalar) -> Any:
    """Convert one value for a user: a record to a dict, JSON to what it holds, and a null to None."""
    value = scalar.as_py()
    return json.loads(value) if column.kind == kinds.JSON and value is not None else value


def numpy_view(array: pa.Array) -> Array:
    """Do `array.to_numpy()` for numbers, without handing the GIL to another thread. It raises if there are nulls."""
    if array.null_count or not len(array):
        copied: Array = array.to_numpy()
        return copied
    dtype = NUMBER_TYPES[array.type.id]
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def arrow_view(values: Array, type: pa.DataType) -> pa.Array:
    """View NumPy values that have this type already as an Arrow array."""
    return pa.Array.from_buffers(type, len(values), [None, pa.py_buffer(np.ascontiguousarray(values))], 0)


def taken_from(values: pa.Table | pa.ChunkedArray, rows: range | Array) -> Any:
    """Return these rows of a table or a column. Arrow's `take` joins the chunks, so it raises past 2 GiB of strings."""
    if isinstance(rows, range) and rows.step == 1:
        return values.slice(rows.start, len(rows))
    return values.take(np.asarray(rows, np.int64))
