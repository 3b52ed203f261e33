"""Taking the values out of rows that a Python program gives. Their tensors wait in a temporary file."""

import json
import math
import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from gtpipe.errors import ArgumentError, ArgumentTypeError
from gtpipe.perception.io.source_files import Damage, check_depth, printable
from gtpipe.perception.io.storage import unwritable
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.provenance import Provenance
from gtpipe.perception.model.schema import Column, match_name
from gtpipe.perception.readers.common.inference import TypedTensor
from gtpipe.perception.views.declarations import Kinds, parse_kind


class Spool:
    """Copies rows, since the caller may fill the same arrays again for the next one."""

    def __init__(self, file: IO[bytes], near: Path, declared: Kinds) -> None:
        """Tensors go into `file`. If that fails, the error names `near`."""
        self._file, self._near, self._lock = file, near, threading.Lock()
        self._declared = declared
        self._holds_records: dict[str, bool] = {}
        self._size = self._rows = 0
        self.origins: dict[int, Provenance] = {}
        """The provenance of each dataset that the rows are known to come from, by its identity."""
        self._note_origin(declared)

    def copy(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Return a row's values as JSON and `TypedTensor`s."""
        if not isinstance(row, Mapping):
            raise ArgumentTypeError(f"Row {self._rows} is {type(row).__name__}, but a row is a dict of values by name.")
        self._note_origin(getattr(row, "schema", None))
        values = {}
        for name, value in row.items():
            if name not in self._holds_records:
                self._add_column(name)
            try:
                values[name] = self._value(name, value)
            except Damage as damage:
                raise ArgumentError(f"Row {self._rows}, column '{name}': {damage}.") from None
        self._rows += 1
        return values

    def _note_origin(self, columns: Any) -> None:
        if isinstance(columns, Mapping) and isinstance(run := columns.get("run"), Column) and run.provenance:
            self.origins[id(run.provenance)] = run.provenance

    def _add_column(self, name: Any) -> None:
        if not isinstance(name, str) or not name or printable(name) != name:
            raise ArgumentTypeError(f"Row {self._rows}: a column's name must be a string, not {name!r:.80}.")
        typed = match_name(name, self._declared)
        self._holds_records[name] = bool(typed and parse_kind(name, self._declared[typed])[0].arrow_type)

    def _value(self, name: str, value: Any) -> Any:
        if self._holds_records[name] or (array := _as_array(value)) is None:
            check_depth([value])
            return _as_json(value)
        tensor = TypedTensor(array.dtype, array.shape, self._load, self._size, array.dtype, array.shape)
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        self._size += len(content)
        try:
            while len(content):
                content = content[self._file.write(content.data) :]
        except OSError as error:
            raise unwritable(self._near, error) from error
        return tensor

    def _load(self, offset: int, dtype: np.dtype[Any], shape: Sequence[int]) -> Array:
        with self._lock:
            self._file.seek(offset)
            return np.fromfile(self._file, dtype, math.prod(shape)).reshape(shape)


def _as_array(value: Any) -> Array | None:
    """Return a tensor as an array, and None for anything else, such as Python's own numbers and lists."""
    if isinstance(value, bytes | bytearray):
        return np.frombuffer(value, np.uint8)
    if isinstance(value, np.ma.MaskedArray):
        raise Damage("a masked array would lose its mask, so store its data and its mask as two columns")
    if not (hasattr(value, "__array__") or hasattr(value, "__array_interface__")):
        return None
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Damage(f"NumPy cannot read it ({str(error).rstrip('.')})") from None
    return None if array.dtype.kind == "U" else array


def _json_key(key: Any) -> str:
    plain = key.item() if isinstance(key, np.generic) else key
    if not isinstance(plain, str | int | float | None):
        raise Damage(f"a {type(key).__name__} cannot be the key of a dict, so give a string or a number")
    return plain if isinstance(plain, str) else json.dumps(plain)


def _as_json(value: Any) -> Any:
    """Return a copy that is made of plain JSON values."""
    if isinstance(value, Mapping):
        copy = {_json_key(key): _as_json(item) for key, item in value.items()}
        if len(copy) < len(value):
            raise Damage("two keys of a dict are the same as strings, which is how JSON keeps them")
        return copy
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if hasattr(value, "__array__"):
        return np.asarray(value).tolist()
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if not isinstance(value, str | int | float | None):
        raise Damage(
            f"a {type(value).__name__} cannot be stored, so give an array, a number, a string, a list or a dict"
        )
    return value
