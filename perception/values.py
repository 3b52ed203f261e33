"""The Python value that users get for a cell of the captures table."""

import json
from typing import Any

import pyarrow as pa

from gtpipe.perception import kinds
from gtpipe.perception.schema import Column


def python_value(column: Column, scalar: pa.Scalar) -> Any:
    """Records as dicts, lists of records as lists of dicts, JSON parsed, and None for a null."""
    value = scalar.as_py()
    return json.loads(value) if column.kind == kinds.JSON and value is not None else value
