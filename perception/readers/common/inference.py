"""Describing columns that nobody declared: a column's kind, element type and shape are what all its values need."""

import dataclasses
import datetime
import decimal
import functools
import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from gtpipe.errors import ArgumentError, DataError
from gtpipe.perception.io.limits import MAX_RANK, MAX_TENSOR_BYTES
from gtpipe.perception.io.source_files import Damage, check_depth
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array, ElementType
from gtpipe.perception.model.kinds import Kind
from gtpipe.perception.model.schema import Column, LabelTable
from gtpipe.perception.model.tensor_column import LazyTensor
from gtpipe.perception.views.declarations import Kinds, as_kind, parse_kind

_WIDENED = {"int8": "i4", "int16": "i4", "float16": "f4"}
_SCALAR_KINDS = {bool: kinds.FLAG, int: kinds.INTEGER, float: kinds.NUMBER, str: kinds.TEXT}
# A name says what a column is, if the values fit. Vectors are left out: they have conventions.
_KINDS_BY_NAME = {
    name: kind
    for name, kind in kinds.KINDS.items()
    if kind in (kinds.RGB, kinds.ALPHA) or (kind.is_label and not kind.channels)
}
_VECTOR_LENGTHS = {"translation": 3, "size": 3, "position": 3, "rotation": 4, "color": 4}
_REFUSALS = pa.ArrowException, TypeError, ValueError, OverflowError


class TypedTensor:
    """A tensor whose dtype and shape are known, and which `load(*arguments)` gives. Raises as `checked_type` does."""

    def __init__(self, dtype: np.dtype[Any], shape: Sequence[int], load: Callable[..., Array], *arguments: Any) -> None:
        self.dtype, self.shape, self._load, self._arguments = dtype, tuple(shape), load, arguments
        self.element_type = checked_type(dtype, self.shape)

    def read(self) -> Array:
        """Return the values, in the element type."""
        values = np.asarray(self._load(*self._arguments), self.element_type.dtype, order="C")
        if values.shape != self.shape:
            raise DataError("A file of tensors has changed since it was opened. Open it again.")
        return values


def scalar(value: Any) -> Any:
    """Return a tensor without axes as a Python number, and any other value as it is."""
    return value.read().item() if isinstance(value, TypedTensor) and not value.shape else value


@functools.lru_cache(1024)
def checked_type(dtype: np.dtype[Any], shape: tuple[int, ...]) -> ElementType:
    """Return the element type for `dtype`. Raises Damage if none holds all its values, or the shape is too large."""
    held = np.dtype(_WIDENED.get(dtype.name) or dtype.newbyteorder("<"))
    if not any(held == each.dtype for each in ElementType):
        choices = ", ".join(each.dtype.name for each in ElementType)
        raise Damage(f"no element type holds {dtype}, so it has to be converted to one of {choices}")
    size = math.prod(filter(None, shape)) * held.itemsize
    if len(shape) > MAX_RANK or min(shape, default=0) < 0 or size > MAX_TENSOR_BYTES:
        raise Damage(f"the shape {tuple(shape)} is past the limits of {MAX_RANK} axes and 2 GiB for a tensor")
    return ElementType.from_dtype(held)


class Inference:
    """Describes the columns of one run, and raises DataError for values that fit no column."""

    def __init__(self, run: str, declared: Kinds) -> None:
        self.run, self.declared = run, declared
        self.notes: list[str] = []
        self.kinds = _KINDS_BY_NAME | {name: parse_kind(name, each)[0] for name, each in declared.items()}
        """The kind that a column of each name is meant to have."""

    def column(self, name: str, values: list[Any]) -> tuple[Column, Any]:
        """Return a column's description, and its values: a list of tensors and Nones, or else an Arrow array."""
        wanted = self.declared.get(name)
        if any(type(value) in (bool, int, float) for value in values):
            values = list(map(scalar, values))  # `x.mean() if len(x) else 0.0` gives NumPy's numbers and Python's
        if any(isinstance(value, TypedTensor) for value in values):
            return self._tensor_column(name, values, wanted), values
        if wanted and all(value is None or isinstance(value, LazyTensor) for value in values):
            column = wanted if isinstance(wanted, Column) else Column.of_kind(name, self.kinds[name])
            if column.is_tensor:
                return dataclasses.replace(column, name=name), values
        return self._record_column(name, values, wanted)

    def array(self, name: str, values: list[Any], kind: Kind) -> pa.Array:
        """Return the values of a column that holds no tensors."""
        try:
            if kind == kinds.JSON:
                check_depth(values)
                values = [None if value is None else _as_json(value) for value in values]
            return pa.array(values, kind.arrow_type)
        except (Damage, *_REFUSALS) as error:
            raise DataError(f"{self.run}: '{name}' cannot be stored as {kind}: {error}. Convert its values.") from None

    def _tensor_column(self, name: str, values: list[Any], wanted: str | Column | None) -> Column:
        present = [(row, value) for row, value in enumerate(values) if value is not None]
        first_row, first = next((row, value) for row, value in present if isinstance(value, TypedTensor))
        for row, value in present:
            is_tensor = isinstance(value, TypedTensor)
            if not (is_tensor and value.element_type == first.element_type and len(value.shape) == len(first.shape)):
                got = f"{value.dtype} {value.shape}" if is_tensor else f"{value!r:.60}"
                raise DataError(
                    f"{self.run}: '{name}' is {first.dtype} {first.shape} in row {first_row}, but {got} in row {row}. "
                    "A column has one element type and one number of axes."
                )
        if first.dtype.name in _WIDENED:
            self.notes.append(
                f"'{name}' is {first.dtype.name}, and is kept as {first.element_type}, with the same values."
            )
        lengths = map(set, zip(*{value.shape for _, value in present}, strict=True))
        shape = tuple(each.pop() if len(each) == 1 else None for each in lengths)
        column = Column(name, kinds.TENSOR, first.element_type, shape)
        if wanted is None and name in _KINDS_BY_NAME and _KINDS_BY_NAME[name].element_type == first.element_type:
            wanted = name
        try:
            fitted = as_kind(column, wanted) if wanted else column
        except ArgumentError:  # if it was declared, `with_kinds` says so
            return column
        return fitted if fitted.element_type == column.element_type else column

    def _record_column(self, name: str, values: list[Any], wanted: str | Column | None) -> tuple[Column, pa.Array]:
        kind = self.kinds[name] if wanted else None
        if kind is None or kind.arrow_type is None:
            kind = _plain_kind(values)
            if kind == kinds.JSON and name in _KINDS_BY_NAME and not misfit(values, _KINDS_BY_NAME[name].arrow_type):
                kind = _KINDS_BY_NAME[name]
        elif kind != kinds.JSON and (why := misfit(values, kind.arrow_type)):
            raise DataError(f"{self.run}: '{name}' is not of kind {kind}: {why}. Correct it, or declare it as json.")
        array = self.array(name, values, kind)
        if kind == kinds.HIERARCHY and array.flatten().field("instance_id").null_count:
            raise DataError(f"{self.run}: a record of '{name}' has no instance_id. Say whose children it lists.")
        if isinstance(wanted, Column) and wanted.kind == kind:
            return dataclasses.replace(wanted, name=name), array
        table = LabelTable.SEEN if kind in kinds.OBJECT_LISTS else LabelTable.DECLARED
        return Column.of_kind(name, kind, labels=_labels(array), label_table=table), array


def _plain(value: Any) -> Any:
    """Convert a value that the JSON encoder does not know."""
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | decimal.Decimal):
        return str(value)
    if not isinstance(value, np.generic | np.ndarray):
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.tolist()


_as_json = json.JSONEncoder(separators=(",", ":"), default=_plain).encode


def _plain_kind(values: list[Any]) -> Kind:
    """Return the kind of single values that holds them all exactly, or else JSON."""
    types = set(map(type, values)) - {type(None)}
    integers = [value for value in values if type(value) is int]
    if types == {int, float} and max(map(abs, integers)) <= 2**53:
        return kinds.NUMBER
    if len(types) != 1 or not all(-(2**63) <= value < 2**63 for value in integers):
        return kinds.JSON
    return _SCALAR_KINDS.get(types.pop(), kinds.JSON)


def misfit(values: Sequence[Any], arrow_type: pa.DataType | None) -> str | None:
    """Return why `arrow_type` would not hold the values as they are. Arrow drops unknown fields and fractions."""
    present = [value for value in values if value is not None]
    if isinstance(arrow_type, pa.ListType):
        if not all(isinstance(value, list | tuple | np.ndarray) for value in present):
            return "a value is not a list"
        items = [item for value in present for item in value]
        return "a list holds None" if any(item is None for item in items) else misfit(items, arrow_type.value_type)
    if isinstance(arrow_type, pa.StructType):
        if not all(isinstance(value, dict) for value in present):
            return "a record is not a dict"
        if unknown := set().union(*present) - set(arrow_type.names):
            return f"a record has the field {min(map(str, unknown))!r}, and may only have {', '.join(arrow_type.names)}"
        for field in arrow_type:
            held = [record[field.name] for record in present if record.get(field.name) is not None]
            if why := misfit(held, field.type):
                return why
            if (length := _VECTOR_LENGTHS.get(field.name)) and any(len(each) != length for each in held):
                return f"a record's {field.name} does not have {length} numbers"
        return None
    try:
        is_exact = arrow_type is not None and all(
            stored == value or value != value  # NaN equals nothing
            for stored, value in zip(pa.array(present, arrow_type).to_pylist(), present, strict=True)
        )
    except _REFUSALS as error:
        return str(error)
    return None if is_exact else f"a value would change as {arrow_type}"


def _labels(array: pa.Array) -> dict[int, str]:
    """Return the labels that a column's objects have. Of several names for an id, the first counts."""
    item_type = array.type.value_type if isinstance(array.type, pa.ListType) else None
    if not (isinstance(item_type, pa.StructType) and "label" in item_type.names):
        return {}
    pairs = pa.Table.from_struct_array(array.flatten()).select(["label_id", "label"]).drop_null()
    distinct = pairs.group_by(pairs.column_names, use_threads=False).aggregate([]).to_pylist()
    return dict(sorted({pair["label_id"]: pair["label"] for pair in reversed(distinct)}.items()))
