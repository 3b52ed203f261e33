"""Tensors that SOLO wrote as `"key": ["<base64>"]`, without their type and shape. The user supplies those."""

import base64
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gtpipe.errors import ArgumentError, ArgumentTypeError, DataError
from gtpipe.perception.io.limits import MAX_RANK, MAX_TENSOR_BYTES
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Captures, Key, Source, SourceView
from gtpipe.perception.model.element_type import Array, ElementType
from gtpipe.perception.model.schema import Column, Schema
from gtpipe.perception.model.tensor_column import TensorColumn
from gtpipe.perception.views.custom_fields import CUSTOM_HOLDERS

TensorDeclarations = Sequence[str] | Mapping[str, str]
"""As in ["pose=Float:4x4"], or the same as a dict."""

_DECLARATION = re.compile(
    r"(?P<key>.+)=\s*(?P<type>\w+)\s*:\s*(?P<shape>(?:N|\d{1,10})(?:\s*[x\u00d7,]\s*\d{1,10})*)?\s*", re.I
)
_ROWS_AT_ONCE = 64


def parse_declarations(texts: TensorDeclarations) -> dict[str, Column]:
    """Check the argument `tensors`. Returns the column that each of its strings asks for."""
    if isinstance(texts, Mapping):
        texts = [f"{key}={value}" for key, value in texts.items()]
    if not isinstance(texts, Sequence):
        raise ArgumentTypeError(f"'tensors' must be a list such as ['pose=Float:4x4'], not {texts!r:.80}.")
    return {str(text): _parse(text) for text in ([texts] if isinstance(texts, str) else texts)}


def _parse(text: str) -> Column:
    if not (match := _DECLARATION.fullmatch(str(text))):
        raise ArgumentError(f"{text!r:.80} does not declare a tensor. Write KEY=TYPE:SHAPE, as in pose=Float:4x4.")
    shape = tuple(int(length) if length.isdigit() else None for length in re.findall(r"\d+|[nN]", match["shape"] or ""))
    element_type = ElementType(match["type"])
    size = math.prod(1 if length is None else length for length in shape) * element_type.dtype.itemsize
    if len(shape) > MAX_RANK or not 0 < size <= MAX_TENSOR_BYTES:
        raise ArgumentError(f"{text!r:.80}: a tensor has at most {MAX_RANK} axes, and from 1 byte to 2 GiB.")
    return Column(match["key"].strip(), kinds.TENSOR, element_type, shape)


class WithTensors(SourceView):
    """A source with a column for each declared tensor, which is read from `extras` and `metrics`."""

    def __init__(self, inner: Source, declared: Mapping[str, Column]) -> None:
        self._columns = {column.name: column for column in declared.values()}
        self._holders = [name for name in CUSTOM_HOLDERS if inner.schema.get(name) in inner.schema.of_kind(kinds.JSON)]
        super().__init__(inner, Schema([*inner.schema.values(), *declared.values()]), {"tensors": list(declared)})
        for name in self._columns:
            if name in inner.schema:
                raise ArgumentError(f"There already is a column '{name}'. Put its record's id first, as in ID.{name}.")
            if not any(self._occurrences(name)):
                raise ArgumentError(f'No capture has a tensor under the key "{name}". Check its spelling in a frame.')

    def read(self, rows: Sequence[int], columns: Sequence[str]) -> Captures:
        schema = self.schema.select(columns)
        own = [self._columns[name] for name in schema if name in self._columns]
        inner = [name for name in schema if name not in self._columns]
        captures = self._inner.read(rows, list(dict.fromkeys([*inner, *(self._holders if own else ())])))
        tensors = dict(captures.tensors)
        for column in own:
            found = self._found(captures, column.name)
            arrays = [_decoded(texts, column, captures.key(row)) for row, texts in enumerate(found)]
            tensors[column.name] = TensorColumn.of_arrays(arrays)
        return Captures(captures.records.select(schema.records_schema().names), tensors)

    def _occurrences(self, name: str) -> Iterator[list[str]]:
        for start in range(0, len(self), _ROWS_AT_ONCE):
            rows = range(len(self))[start : start + _ROWS_AT_ONCE]
            yield from self._found(self._inner.read(rows, self._holders), name)

    def _found(self, captures: Captures, name: str) -> list[list[str]]:
        found: list[list[str]] = [[] for _ in range(len(captures))]
        for holder in self._holders:
            for texts, text in zip(found, captures.records[holder].to_pylist(), strict=True):
                texts += _under(json.loads(text or "null"), name, None)
        return found


def _under(value: Any, name: str, record_id: Any) -> Iterator[str]:
    """Yield the base64 strings in the field `name`, or `<id of the record>.<field>`, in the order of the file."""
    if type(value) is list:
        for item in value:
            yield from _under(item, name, record_id)
    elif type(value) is dict:
        record_id = value.get("id", record_id)
        for key, item in value.items():
            if type(item) is list and len(item) == 1 and type(item[0]) is str:
                if name in (key, f"{record_id}.{key}"):
                    yield item[0]
            elif key != "@frames":
                yield from _under(item, name, record_id)


def _decoded(texts: list[str], column: Column, capture: Key) -> Array | None:
    """Return one capture's tensor. Several occurrences are stacked, if the column's first length is N."""
    if not texts:
        return None
    assert column.element_type is not None
    dtype, varies = column.element_type.dtype, None in column.shape
    lengths = [length for length in column.shape if length is not None]
    declared = f"{column.element_type}:{'x'.join(map(str, lengths))}"
    place = f"The tensor '{column.name}' in sequence {capture.sequence}, step {capture.step}"
    if len(texts) > 1 and not varies:
        raise DataError(
            f"{place} occurs {len(texts)} times. Stack them with N as the first length, as in "
            f"{column.name}={declared.replace(':', ':Nx')}, or pick one record, as in ID.{column.name}."
        )
    try:
        parts = [base64.b64decode(text, validate=True) for text in texts]
    except ValueError:
        raise DataError(f"{place} is not base64. Check that the key names a tensor.") from None
    size = math.prod(lengths) * dtype.itemsize
    for part in parts:
        fits = len(part) % size == 0 if varies else len(part) == size
        if not fits:
            raise DataError(
                f"{place} has {len(part):,} bytes, but {declared} takes {size:,}. Correct the type or shape."
            )
    values = np.frombuffer(b"".join(parts), np.uint8)
    values = values != 0 if dtype == np.bool_ else values.view(dtype)
    return values.reshape([-1, *lengths] if varies else lengths)
