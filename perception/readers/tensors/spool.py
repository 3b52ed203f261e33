"""Rows from Python as a source, with what the user declares about their columns. Tensors wait in a temporary file."""

import contextlib
import dataclasses
import json
import math
import os
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow.compute as pc

from gtpipe.errors import ArgumentError, ArgumentTypeError
from gtpipe.perception.io.locations import absolute, local_path
from gtpipe.perception.io.source_files import Damage, check_depth, printable
from gtpipe.perception.io.storage import unwritable
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Source, record_batches
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.history import Histories, merged_histories
from gtpipe.perception.model.location import Location
from gtpipe.perception.model.provenance import Provenance
from gtpipe.perception.model.schema import Column, LabelTable, Schema, match_name
from gtpipe.perception.readers.common.inference import TypedTensor
from gtpipe.perception.readers.common.records import RecordSource, by_column_name
from gtpipe.perception.views import declarations
from gtpipe.perception.views.declarations import JointNames, Kinds, LabelTables, Links, parse_kind
from gtpipe.perception.views.scenes import record_scenes
from gtpipe.perception.views.subset import Subset


@contextlib.contextmanager
def spooled(
    rows: Iterable[Mapping[str, Any]],
    near: Location,
    declared: Kinds | None,
    labels: LabelTables | None,
    *,
    joints: JointNames | None = None,
    cameras: Links | None = None,
    masks: Links | None = None,
    origin: Subset | None = None,
) -> Iterator[Source]:
    """Yield a source of `rows`. Their tensors wait in a temporary file, since the last row can change the schema.

    Args:
        near: the destination. It names the run, and the file is on its disk.
        declared, labels, joints, cameras, masks: the options of `gtpipe.write`.
        origin: the dataset whose rows these are, if any. Its schema and provenance are kept.
    """
    if isinstance(rows, Mapping | str | bytes) or not isinstance(rows, Iterable):
        raise ArgumentTypeError(f"'rows' must be an iterable with a dict for each row, not {type(rows).__name__}.")
    own = schema if isinstance(schema := getattr(rows, "schema", None), Schema) else {}
    declared = {**own, **by_column_name(declarations.checked_kinds(declared), own)}
    tables, near = _checked_labels(labels or {}), absolute(near)
    with _temporary_file(local_path(near)) as file:
        spool = _Spool(file, local_path(near) or Path(tempfile.gettempdir()), declared)
        gathered = RecordSource("rows", printable(near.name), map(spool.copy, rows), declared, tables)
        source = declarations.with_kinds(gathered, declared)
        source.schema = _with_labels(source.schema, tables)
        source.schema = declarations.with_links(_with_joints(source, joints), cameras, masks)
        if origin is None:
            source.provenance = [*source.provenance, *_inherited_histories(source, spool.origins.values())]
        else:
            record_scenes(earlier := origin.source)
            source.provenance = [*earlier.provenance, *source.provenance]
            source.roots, source.skipped_before = earlier.roots, [*earlier.skipped_before, *earlier.skipped]
        yield source


def _temporary_file(near: Path | None) -> IO[bytes]:
    """Open a file without a name, on the disk of `near` if possible: the system's temporary folder may be memory."""
    if near is not None:
        with contextlib.suppress(OSError):
            return tempfile.TemporaryFile(dir=next(filter(os.path.isdir, near.parents)), prefix=".gtpipe-", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def _inherited_histories(source: Source, origins: Iterable[Provenance]) -> list[dict[str, Any]]:
    """Return a record of how often each run was processed, for rows that were made from a dataset's.

    Without it they would draw the same random numbers again, and a second `random_flip` would undo the first.
    """
    runs = {run for keys in record_batches(source, []) for run in keys["run"].unique().to_pylist()}
    record = merged_histories(
        (run, Histories(provenance).of(run))
        for provenance in origins
        for run in sorted(runs.intersection(str(each.get("run")) for each in provenance))
    )
    return [record] if record else []


def _checked_labels(tables: LabelTables) -> LabelTables:
    if not isinstance(tables, Mapping) or not all(map(_is_label_table, tables.values())):
        raise ArgumentTypeError(f"'labels' must be a dict such as {{'semantic': {{1: 'road'}}}}, not {tables!r:.80}.")
    return {name: {int(id_): label for id_, label in sorted(table.items())} for name, table in tables.items()}


def _with_labels(schema: Schema, tables: LabelTables) -> Schema:
    labelled = (
        dataclasses.replace(schema.find(name), labels=table, label_table=LabelTable.DECLARED)
        for name, table in tables.items()
    )
    return Schema([*schema.values(), *labelled])


def _is_label_table(table: Any) -> bool:
    return isinstance(table, Mapping) and all(
        isinstance(id_, int | np.integer) and abs(int(id_)) < 2**31 and isinstance(label, str)
        for id_, label in table.items()
    )


def _with_joints(source: Source, joints: JointNames | None) -> Schema:
    if not isinstance(joints, Mapping | None) or not all(map(_is_list_of_names, (joints or {}).values())):
        raise ArgumentTypeError(f"'joints' must be a dict such as {{'keypoints': ['nose']}}, not {joints!r:.80}.")
    named = (_with_template(source, source.schema.find(typed), names) for typed, names in (joints or {}).items())
    return Schema([*source.schema.values(), *named])


def _is_list_of_names(names: Any) -> bool:
    return isinstance(names, list | tuple) and bool(names) and all(isinstance(name, str) for name in names)


def _with_template(source: Source, column: Column, joints: Sequence[str]) -> Column:
    """Return a column of keypoints with its joints named. Raises ArgumentError if the names do not fit."""
    name = column.name
    if column.kind != kinds.KEYPOINTS:
        raise ArgumentError(
            f"'joints' has '{name}', which is of kind {column.kind}. Declare `kinds={{{name!r}: 'keypoints'}}`."
        )
    if len(set(joints)) < len(joints):
        raise ArgumentError(f"'joints' gives two joints of '{name}' one name. Give each its own.")
    objects = pc.list_flatten(source.read(range(len(source)), [name]).records[name])
    indices = pc.struct_field(pc.list_flatten(pc.struct_field(objects, "points")), "index")
    if unnamed := set(pc.unique(indices).to_pylist()) - set(range(len(joints))):
        raise ArgumentError(
            f"'joints' names the joints 0 to {len(joints) - 1} of '{name}', but a point has the index "
            f"{unnamed.pop()}. Name every joint, and count from 0."
        )
    points = [{"label": label, "index": index, "color": [255] * 4} for index, label in enumerate(joints)]
    template = {"templateId": name, "templateName": name, "keypoints": points, "skeleton": []}
    return dataclasses.replace(column, details={**column.details, "template": template})


class _Spool:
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
