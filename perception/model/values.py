"""Values out of the captures table."""

import json
from typing import Any

import numpy as np
import pyarrow as pa

from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column

NUMBER_TYPES = {pa.from_numpy_dtype(code).id: np.dtype(code) for code in np.typecodes["AllInteger"] + "fd"}
"""By the id of the Arrow type."""


def python_value(column: Column, scalar: pa.Scalar) -> Any:
    """Records as dicts, lists of records as lists of dicts, JSON parsed, and None for a null."""
    value = scalar.as_py()
    return json.loads(value) if column.kind == kinds.JSON and value is not None else value


def numpy_view(array: pa.Array) -> Array:
    """`array.to_numpy()` for numbers, without handing the GIL to another thread. It raises if there are nulls."""
    if array.null_count or not len(array):
        copied: Array = array.to_numpy()
        return copied
    dtype = NUMBER_TYPES[array.type.id]
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def arrow_view(values: Array, type: pa.DataType) -> pa.Array:
    """The inverse of `numpy_view`, for values that have that type already."""
    return pa.Array.from_buffers(type, len(values), [None, pa.py_buffer(np.ascontiguousarray(values))], 0)
