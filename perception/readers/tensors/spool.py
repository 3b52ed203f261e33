"""Rows from Python as a source. Their tensors wait in a temporary file until the last row has settled the schema."""

import contextlib
import dataclasses
import json
import os
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow.compute as pc

from gtpipe.errors import ArgumentError, ArgumentTypeError
from gtpipe.perception.io.buckets.path import BucketPath
from gtpipe.perception.io.locations import Location, absolute
from gtpipe.perception.io.source_files import Damage, check_depth, printable
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Source, record_batches
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.history import Histories, merged_histories
from gtpipe.perception.model.provenance import Provenance
from gtpipe.perception.model.schema import Column, LabelTable, Schema
from gtpipe.perception.readers.tensors.rows import LazyTensor, RowsSource
from gtpipe.perception.store.files import unwritable
from gtpipe.perception.views.declarations import (
    JointNames,
    Kinds,
    LabelTables,
    Links,
    checked_kinds,
    parse_kind,
    with_kinds,
    with_links,
)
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
    """The file has no name, and is on `near`'s disk if it has one: the system's temporary folder may be memory."""
    if isinstance(rows, Mapping | str | bytes) or not isinstance(rows, Iterable):
        raise ArgumentTypeError(f"'rows' must be an iterable with a dict for each row, not {type(rows).__name__}.")
    near = absolute(near)
    # A dataset brings its own meanings.
    own = schema if isinstance(schema := getattr(rows, "schema", None), Schema) else {}
    declared, tables = {**own, **checked_kinds(declared)}, _checked_labels(labels)
    with contextlib.ExitStack() as stack:
        try:
            folder = None if isinstance(near, BucketPath) else next(filter(os.path.isdir, near.parents))
            file = stack.enter_context(tempfile.TemporaryFile(dir=folder, prefix=".gtpipe-", buffering=0))
        except OSError:
            file = stack.enter_context(tempfile.TemporaryFile(buffering=0))
        spool = _Spool(file, near if isinstance(near, Path) else Path(tempfile.gettempdir()), declared)
        gathered = RowsSource("rows", printable(near.name), map(spool.row, rows), declared, tables)
        source = with_kinds(gathered, declared)
        source.schema = with_links(_with_joints(_with_labels(source.schema, tables), joints), cameras, masks)
        _check_joints(source, joints or {})
        if origin is None:
            source.provenance = [*source.provenance, *_inherited_histories(source, spool.origins.values())]
        else:
            whole = origin.source
            record_scenes(whole)
            source.provenance = [*whole.provenance, *source.provenance]
            source.roots, source.skipped_before = whole.roots, [*whole.skipped_before, *whole.skipped]
        yield source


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


def _checked_labels(labels: LabelTables | None) -> LabelTables:
    tables = labels or {}
    if not isinstance(tables, Mapping) or not all(map(_is_label_table, tables.values())):
        raise ArgumentTypeError(f"'labels' must be a dict such as {{'semantic': {{1: 'road'}}}}, not {labels!r:.80}.")
    return {name: {int(id_): label for id_, label in sorted(table.items())} for name, table in tables.items()}


def _with_labels(schema: Schema, tables: LabelTables) -> Schema:
    columns = {
        name: dataclasses.replace(schema[name], labels=table, label_table=LabelTable.DECLARED)
        for name, table in tables.items()
    }
    return Schema({**schema, **columns}.values())


def _is_label_table(table: Any) -> bool:
    return isinstance(table, Mapping) and all(
        isinstance(id_, int | np.integer) and abs(int(id_)) < 2**31 and isinstance(label, str)
        for id_, label in table.items()
    )


def _with_joints(schema: Schema, joints: JointNames | None) -> Schema:
    columns = dict(schema)
    if not isinstance(joints, Mapping | None) or not all(map(_is_list_of_names, (joints or {}).values())):
        raise ArgumentTypeError(f"'joints' must be a dict such as {{'keypoints': ['nose']}}, not {joints!r:.80}.")
    for name, names in (joints or {}).items():
        if schema[name].kind != kinds.KEYPOINTS:
            raise ArgumentError(
                f"'joints' has '{name}', which is of kind {schema[name].kind}. Declare kinds={{{name!r}: 'keypoints'}}."
            )
        if len(set(names)) < len(names):
            raise ArgumentError(f"'joints' gives two joints of '{name}' one name. Give each its own.")
        points = [{"label": label, "index": index, "color": [255] * 4} for index, label in enumerate(names)]
        template = {"templateId": name, "templateName": name, "keypoints": points, "skeleton": []}
        columns[name] = dataclasses.replace(schema[name], details={**schema[name].details, "template": template})
    return Schema(columns.values())


def _is_list_of_names(names: Any) -> bool:
    return isinstance(names, list | tuple) and bool(names) and all(isinstance(name, str) for name in names)


def _check_joints(source: Source, joints: JointNames) -> None:
    for name, names in joints.items():
        objects = pc.list_flatten(source.read(range(len(source)), [name]).records[name])
        indices = pc.struct_field(pc.list_flatten(pc.struct_field(objects, "points")), "index")
        if strays := set(pc.unique(indices).to_pylist()) - set(range(len(names))):
            raise ArgumentError(
                f"'joints' names the joints 0 to {len(names) - 1} of '{name}', but a point has the index "
                f"{strays.pop()}. Name every joint, and count from 0."
            )


class _Spool:
    def __init__(self, file: IO[bytes], near: Location, declared: Kinds) -> None:
        self._file, self._near, self._lock = file, near, threading.Lock()
        self._records = {name for name, each in declared.items() if parse_kind(name, each)[0].arrow_type}
        self._size = self._rows = 0
        self.origins: dict[int, Provenance] = {}
        """Those of the datasets that the rows are known to come from, by identity."""
        self._note_origin(declared)

    def _note_origin(self, columns: Any) -> None:
        if isinstance(columns, Mapping) and isinstance(run := columns.get("run"), Column) and getattr(run, "provenance", None):
            self.origins[id(run.provenance)] = run.provenance

    def row(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """A copy, since the caller may fill the same arrays again for the next row."""
        if not isinstance(row, Mapping):
            raise ArgumentTypeError(f"Row {self._rows} is {type(row).__name__}, but a row is a dict of values by name.")
        self._note_origin(getattr(row, "schema", None))
        values = {}
        for name, value in row.items():
            if not isinstance(name, str) or not name or printable(name) != name:
                raise ArgumentTypeError(f"Row {self._rows}: a column's name must be text, not {name!r:.80}.")
            try:
                values[name] = self._value(name, value)
            except Damage as damage:
                raise ArgumentError(f"Row {self._rows}, column '{name}': {damage}.") from None
        self._rows += 1
        return values

    def _value(self, name: str, value: Any) -> Any:
        if name in self._records or (array := _as_array(value)) is None:
            check_depth([value])
            return _copied(value)
        tensor = LazyTensor(array.dtype, array.shape, self._load, self._size, array.dtype, array.shape)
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
            return np.fromfile(self._file, dtype, int(np.prod(shape))).reshape(shape)


def _as_array(value: Any) -> Array | None:
    """None for what is not a tensor. Python's own numbers and lists are not."""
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
        raise Damage(f"a {type(key).__name__} cannot be the key of a dict, so give text or a number")
    return plain if isinstance(plain, str) else json.dumps(plain)


def _copied(value: Any) -> Any:
    """As plain JSON values."""
    if isinstance(value, Mapping):
        copy = {_json_key(key): _copied(item) for key, item in value.items()}
        if len(copy) < len(value):
            raise Damage("two keys of a dict are the same as text, which is how JSON keeps them")
        return copy
    if isinstance(value, list | tuple):
        return list(map(_copied, value))
    if hasattr(value, "__array__"):
        return np.asarray(value).tolist()
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if not isinstance(value, str | int | float | None):
        raise Damage(f"a {type(value).__name__} cannot be stored, so give an array, a number, text, a list or a dict")
    return value
