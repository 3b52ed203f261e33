"""What a loader does with a capture that lacks a column."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pyarrow as pa

from gtpipe.errors import DataError
from gtpipe.perception.model.captures import Captures, Key
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column

Missing = Literal["error", "skip", "zeros"]

SKIP_OR_ZEROS = "Pass missing='skip' to leave such captures out, or missing='zeros' to take zeros for it."
NO_SHAPE = "Its size varies by capture, so zeros cannot stand for it. Pass missing='skip'."


def key_of(records: pa.Table, row: int) -> Key:
    return Captures(records, {}).key(row)


def require(records: pa.Table, column: str, is_present: Sequence[bool] | Array, remedy: str = SKIP_OR_ZEROS) -> None:
    """Raise for the first capture that lacks the column. Zeros or an empty list would teach that it shows nothing."""
    if not np.all(is_present):
        raise lacking(key_of(records, int(np.argmin(is_present))), column, remedy)


def lacking(capture: Key, column: str, remedy: str = SKIP_OR_ZEROS) -> DataError:
    """The error for a capture that lacks a column."""
    return DataError(f"{capture} has no '{column}'. {remedy}")


def fixed_shape(column: Column) -> tuple[int, ...] | None:
    """The shape of the zeros that stand for a missing value. None if it varies by row."""
    known = tuple(length for length in column.shape if length is not None)
    return known if known == column.shape else None
