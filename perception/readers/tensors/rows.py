"""A source made of rows that nobody described: the schema is what all of them turn out to need."""

import dataclasses
import datetime
import decimal
import functools
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.errors import ArgumentError, DataError, OutOfRangeError
from gtpipe.perception.io.limits import MAX_COLUMNS, MAX_RANK, MAX_ROWS, MAX_TENSOR_BYTES
from gtpipe.perception.io.source_files import Damage, check_depth
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Captures, Cell, Key, Source, filled
from gtpipe.perception.model.element_type import Array, ElementType
from gtpipe.perception.model.kinds import Kind
from gtpipe.perception.model.schema import KEY_COLUMNS, KEYS, Column, LabelTable, Schema
from gtpipe.perception.readers.tensors.object_ids import give_instance_ids, give_label_ids, is_incomplete
from gtpipe.perception.views.declarations import Kinds, LabelTables, as_kind, parse_kind

_WIDENED = {"int8": "i4", "int16": "i4", "float16": "f4"}
_SCALAR_KINDS = {bool: kinds.FLAG, int: kinds.INTEGER, float: kinds.NUMBER, str: kinds.TEXT}
# A name says what a column is, if the values fit. Normals and positions are left out: they have conventions.
_KINDS_BY_NAME = {
    kind.name: kind
    for kind in (kinds.RGB, kinds.ALPHA, *kinds.IDS, kinds.DEPTH, kinds.RANGE, *kinds.OBJECT_LISTS, kinds.CAMERA)
}
_VECTOR_LENGTHS = {"translation": 3, "size": 3, "position": 3, "rotation": 4, "color": 4}
_REFUSALS = pa.ArrowException, TypeError, ValueError, OverflowError


class LazyTensor(Cell):
    """A tensor whose type and shape are known, and which `load(*arguments)` gives."""

    def __init__(self, dtype: np.dtype[Any], shape: Sequence[int], load: Callable[..., Array], *arguments: Any) -> None:
        self.dtype, self.shape, self._load, self._arguments = dtype, tuple(shape), load, arguments
        self.element_type = checked_type(dtype, self.shape)

    def read(self, out: Array | None = None) -> Array:
        values = np.asarray(self._load(*self._arguments), self.element_type.dtype, order="C")
        if values.shape != self.shape:
            raise DataError("A file of tensors has changed since it was opened. Open it again.")
        return filled(out, values)


def check_row_count(count: int) -> None:
    if count > MAX_ROWS:
        raise Damage(f"it has {count:,} rows, more than the limit of {MAX_ROWS:,} for one file")


@functools.lru_cache(1024)
def checked_type(dtype: np.dtype[Any], shape: tuple[int, ...]) -> ElementType:
    """The element type that holds every value of `dtype`. Raises Damage if there is none, or the shape is too large."""
    held = np.dtype(_WIDENED.get(dtype.name) or dtype.newbyteorder("<"))
    if not any(held == each.dtype for each in ElementType):
        choices = ", ".join(each.dtype.name for each in ElementType)
        raise Damage(f"no element type holds {dtype}, so it has to be converted to one of {choices}")
    if (
        len(shape) > MAX_RANK
        or min(shape, default=0) < 0
        or math.prod(filter(None, shape)) * held.itemsize > MAX_TENSOR_BYTES
    ):
        raise Damage(f"the shape {tuple(shape)} is past the limits of {MAX_RANK} axes and 2 GiB for a tensor")
    return ElementType.from_dtype(held)


class RowsSource(Source):
    """A value is a `LazyTensor`, None, or JSON. Rows without keys are numbered as sequences."""

    def __init__(
        self,
        format: str,
        run: str,
        rows: Iterable[Mapping[str, Any]],
        declared: Kinds | None = None,
        labels: LabelTables | None = None,
    ) -> None:
        self.format, self._run = format, run
        self._notes: list[str] = []
        self.notes, self.provenance = self._notes, [{"format": format, "run": run}]
        values, self._count = self._gather(rows)
        keys = pa.table({column.name: self._keys(column, values.pop(column.name, None)) for column in KEY_COLUMNS})
        # A step can cut a capture into several rows, which a further key tells apart. A merge can leave it null.
        further = [
            each
            for name, each in (declared or {}).items()
            if isinstance(each, Column) and each.kind in kinds.KEYS and name in values
        ]
        all_keys = pa.table(
            {name: keys[name] for name in KEYS} | {each.name: self._keys(each, values[each.name]) for each in further}
        )
        self._order = pc.sort_indices(all_keys, [(name, "ascending") for name in all_keys.column_names]).to_numpy()
        self._check_distinct(all_keys)
        self._records, self._tensors, columns = keys, {}, []
        self._complete_objects(values, declared or {}, labels or {})
        for name, cells in values.items():
            wanted, cells = (declared or {}).get(name), _unmixed(cells)
            if any(isinstance(cell, LazyTensor) for cell in cells) or _is_empty_tensor(cells, name, wanted):
                columns.append(self._tensor_column(name, cells, wanted))
                self._tensors[name] = cells
            else:
                column, array = self._record_column(name, cells, wanted)
                columns.append(column)
                self._records = self._records.append_column(name, array)
        self.schema = Schema(columns)

    def __len__(self) -> int:
        return self._count

    def read(self, rows: Sequence[int], columns: Sequence[str]) -> Captures:
        if outside := [row for row in rows if not 0 <= row < len(self)]:
            raise OutOfRangeError(f"There is no row {outside[0]}: {self._run} has {len(self):,}.")
        schema, places = self.schema.select(columns), self._order[np.asarray(rows, np.int64)]
        return Captures(
            self._records.select(schema.records_schema().names).take(places),
            {name: [self._tensors[name][at] for at in places.tolist()] for name in schema if name in self._tensors},
        )

    def _gather(self, rows: Iterable[Mapping[str, Any]]) -> tuple[dict[str, list[Any]], int]:
        values: dict[str, list[Any]] = {}
        count = 0
        for count, row in enumerate(rows, 1):
            for name, value in row.items():
                if name not in values:
                    if len(values) == MAX_COLUMNS:
                        raise DataError(f"{self._run} has more than {MAX_COLUMNS:,} columns. Give rows the same names.")
                    values[name] = []
                values[name] += [None] * (count - 1 - len(values[name])) + [value]
        return {name: cells + [None] * (count - len(cells)) for name, cells in values.items()}, count

    def _complete_objects(self, values: Mapping[str, list[Any]], declared: Kinds, labels: LabelTables) -> None:
        """Give the records of objects the ids that they lack."""
        kind_of = _KINDS_BY_NAME | {name: parse_kind(name, each)[0] for name, each in declared.items()}
        lists = {name: cells for name, cells in values.items() if kind_of.get(name) in kinds.OBJECT_LISTS}
        if not any(map(is_incomplete, lists.values())):
            return
        lists = {name: cells for name, cells in lists.items() if not _misfit(cells, kind_of[name].arrow_type)}
        masks = {name: cells for name, cells in values.items() if kind_of.get(name) == kinds.INSTANCE}
        give_instance_ids(self._run, lists, masks)
        # Another dataset's records may lack a label id for a reason, and its table is not ours to extend.
        own = {name: cells for name, cells in lists.items() if not isinstance(declared.get(name), Column)}
        if give_label_ids(own, labels):
            self._notes.append(
                "Labels without an id were numbered in the order of their names. "
                "To get the same numbers for other data, give 'labels', or export with --classes."
            )

    def _keys(self, column: Column, cells: list[Any] | None) -> pa.Array:
        defaults: dict[str, Any] = {"run": self._run, "step": 0, "sensor": ""}
        if cells is None:
            cells = [defaults[column.name]] * self._count if column.name in defaults else list(range(self._count))
        cells = [cell.read().item() if isinstance(cell, LazyTensor) and not cell.shape else cell for cell in cells]
        wanted = str if column.kind == kinds.TEXT_KEY else int
        for row, cell in enumerate(cells):
            if type(cell) is not wanted and (cell is not None or column.name in KEYS):
                got = "a tensor" if isinstance(cell, LazyTensor) else f"{cell!r:.60}"
                raise DataError(
                    f"{self._run}, row {row}: '{column.name}' is part of a row's key and must be "
                    f"{'text' if wanted is str else 'a whole number'}, not {got}. Correct it, or rename the column."
                )
        return self._array(column.name, cells, column.kind)

    def _check_distinct(self, keys: pa.Table) -> None:
        counts = keys.group_by(keys.column_names, use_threads=False).aggregate([([], "count_all")])
        if len(counts) < len(keys):
            repeated = counts.filter(pc.field("count_all") > 1).select(KEYS).slice(0, 1).to_pylist()[0]
            raise DataError(f"Several rows have the key {Key(**repeated)}. Give each its own sequence, step or sensor.")

    def _tensor_column(self, name: str, cells: list[Any], wanted: str | Column | None) -> Column:
        present = [(row, cell) for row, cell in enumerate(cells) if cell is not None]
        if not present:
            return _empty_tensor_column(name, wanted)
        first_row, first = next((row, cell) for row, cell in present if isinstance(cell, LazyTensor))
        for row, cell in present:
            if not isinstance(cell, LazyTensor) or (cell.element_type, len(cell.shape)) != (
                first.element_type,
                len(first.shape),
            ):
                got = f"{cell.dtype} {cell.shape}" if isinstance(cell, LazyTensor) else f"{cell!r:.60}"
                raise DataError(
                    f"{self._run}: '{name}' is {first.dtype} {first.shape} in row {first_row}, but {got} in row {row}. "
                    "A column has one element type and one number of axes."
                )
        if first.dtype.name in _WIDENED:
            self._notes.append(
                f"'{name}' is {first.dtype.name}, and is kept as {first.element_type}, with the same values."
            )
        lengths = map(set, zip(*{cell.shape for _, cell in present}, strict=True))
        shape = tuple(each.pop() if len(each) == 1 else None for each in lengths)
        column = Column(name, kinds.TENSOR, first.element_type, shape)
        if wanted is None and name in _KINDS_BY_NAME and _KINDS_BY_NAME[name].element_type == first.element_type:
            wanted = name
        try:
            fitted = as_kind(column, wanted) if wanted else column
        except ArgumentError:  # if it was declared, `with_kinds` says so
            return column
        return fitted if fitted.element_type == column.element_type else column

    def _record_column(self, name: str, cells: list[Any], wanted: str | Column | None) -> tuple[Column, pa.Array]:
        kind = parse_kind(name, wanted)[0] if wanted else None
        if kind is None or kind.arrow_type is None:
            kind = _plain_kind(cells)
            if kind == kinds.JSON and name in _KINDS_BY_NAME and not _misfit(cells, _KINDS_BY_NAME[name].arrow_type):
                kind = _KINDS_BY_NAME[name]
        elif kind != kinds.JSON and (misfit := _misfit(cells, kind.arrow_type)):
            raise DataError(
                f"{self._run}: '{name}' is not of kind {kind}: {misfit}. Correct it, or declare it as json."
            )
        array = self._array(name, cells, kind)
        if kind == kinds.HIERARCHY and array.flatten().field("instance_id").null_count:
            raise DataError(f"{self._run}: a record of '{name}' has no instance_id. Say whose children it lists.")
        if isinstance(wanted, Column) and wanted.kind == kind:
            return wanted, array
        table = LabelTable.SEEN if kind in kinds.OBJECT_LISTS else LabelTable.DECLARED
        return Column.of_kind(name, kind, labels=_labels(array), label_table=table), array

    def _array(self, name: str, cells: list[Any], kind: Kind) -> pa.Array:
        try:
            if kind == kinds.JSON:
                check_depth(cells)
                cells = [
                    None if cell is None else json.dumps(cell, separators=(",", ":"), default=_plain) for cell in cells
                ]
            return pa.array(cells, kind.arrow_type)
        except (Damage, *_REFUSALS) as error:
            raise DataError(f"{self._run}: '{name}' cannot be stored as {kind}: {error}. Convert its values.") from None


def _unmixed(cells: list[Any]) -> list[Any]:
    """Among Python's numbers, NumPy's are numbers too: `x.mean() if len(x) else 0.0` gives both."""
    if not any(type(cell) in (bool, int, float) for cell in cells):
        return cells
    return [cell.read().item() if isinstance(cell, LazyTensor) and not cell.shape else cell for cell in cells]


def _is_empty_tensor(cells: list[Any], name: str, wanted: str | Column | None) -> bool:
    is_tensor = wanted.is_tensor if isinstance(wanted, Column) else wanted and parse_kind(name, wanted)[0].element_type
    return bool(is_tensor) and all(cell is None for cell in cells)


def _empty_tensor_column(name: str, wanted: str | Column | None) -> Column:
    return (
        dataclasses.replace(wanted, name=name)
        if isinstance(wanted, Column)
        else Column.of_kind(name, parse_kind(name, wanted)[0])
    )


def _plain(value: Any) -> Any:
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | decimal.Decimal):
        return str(value)
    if not isinstance(value, np.generic | np.ndarray):
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.tolist()


def _plain_kind(cells: list[Any]) -> Kind:
    types = set(map(type, cells)) - {type(None)}
    whole = [cell for cell in cells if type(cell) is int]
    if types == {int, float} and max(map(abs, whole)) <= 2**53:
        return kinds.NUMBER
    if len(types) != 1 or not all(-(2**63) <= cell < 2**63 for cell in whole):
        return kinds.JSON
    return _SCALAR_KINDS.get(types.pop(), kinds.JSON)


def _misfit(cells: list[Any], arrow_type: pa.DataType | None) -> str | None:
    """Why `arrow_type` would not hold the cells as they are. Arrow itself drops unknown fields and fractions."""
    present = [cell for cell in cells if cell is not None]
    if isinstance(arrow_type, pa.ListType):
        if not all(isinstance(cell, list | tuple | np.ndarray) for cell in present):
            return "a value is not a list"
        items = [item for cell in present for item in cell]
        return "a list holds None" if any(item is None for item in items) else _misfit(items, arrow_type.value_type)
    if isinstance(arrow_type, pa.StructType):
        if not all(isinstance(cell, dict) for cell in present):
            return "a record is not a dict"
        if unknown := set().union(*present) - set(arrow_type.names):
            return f"a record has the field {min(map(str, unknown))!r}, and may only have {', '.join(arrow_type.names)}"
        for field in arrow_type:
            values = [cell[field.name] for cell in present if cell.get(field.name) is not None]
            if misfit := _misfit(values, field.type):
                return misfit
            if (length := _VECTOR_LENGTHS.get(field.name)) and any(len(each) != length for each in values):
                return f"a record's {field.name} does not have {length} numbers"
        return None
    try:
        is_exact = arrow_type is not None and all(
            held == cell or cell != cell
            for held, cell in zip(pa.array(present, arrow_type).to_pylist(), present, strict=True)
        )
    except _REFUSALS as error:
        return str(error)
    return None if is_exact else f"a value would change as {arrow_type}"


def _labels(array: pa.Array) -> dict[int, str]:
    if not (isinstance(array.type, pa.ListType) and "label" in array.type.value_type.names):
        return {}
    pairs = pa.Table.from_struct_array(array.flatten()).select(["label_id", "label"]).drop_null()
    distinct = pairs.group_by(pairs.column_names, use_threads=False).aggregate([]).to_pylist()
    return dict(sorted({pair["label_id"]: pair["label"] for pair in reversed(distinct)}.items()))
