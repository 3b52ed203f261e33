"""A file of tensors, or a folder of them, as a source."""

import json
import re
from collections.abc import Iterator
from typing import Any

from gtpipe.errors import DataError
from gtpipe.perception.io.cache import ByteCache
from gtpipe.perception.io.json_fields import Node
from gtpipe.perception.io.locations import absolute, folders_in, is_file, is_folder, may_enter, names_in, read_each
from gtpipe.perception.io.source_files import Damage, DamagedFileError, is_litter, printable, read_json, reading
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Skipped, Source
from gtpipe.perception.model.location import Location
from gtpipe.perception.model.schema import KEYS, Column
from gtpipe.perception.readers.base import Reader, ReadOptions, Scope
from gtpipe.perception.readers.common.inference import scalar
from gtpipe.perception.readers.common.records import RecordSource
from gtpipe.perception.readers.tensors import arrow_files, numpy_files
from gtpipe.perception.store import names
from gtpipe.perception.store.manifest import columns_from_json
from gtpipe.perception.store.older_columns import completed
from gtpipe.perception.views.declarations import linked
from gtpipe.perception.views.splits import PART_KEY, split_of_folder

_NUMPY = ".npy", ".npz"
_SUFFIXES = *_NUMPY, ".arrow", ".feather", ".ipc", ".parquet"
DESCRIPTION = "gtpipe-columns.json"
"""Beside the files of `--to npz`: what their columns mean, and where the data came from."""
_FILE_COLUMN = "file"
_CACHE_SIZE = 256 * 1024 * 1024


class TensorFilesReader(Reader):
    """A NumPy, Arrow or Parquet file, or a folder of them."""

    looks_for = f"files of tensors ({', '.join(_SUFFIXES)})"
    scope = Scope.LOOSE

    def find(self, path: Location) -> list[Location]:
        return [path] if _files(path) else []

    def open(self, path: Location, options: ReadOptions) -> Source:
        return _Files(absolute(path), options).source()


class NpzExportReader(TensorFilesReader):
    """What `--to npz` wrote, or the folder of one of its splits."""

    looks_for = f"an export to npz ({DESCRIPTION})"
    scope = Scope.FOLDER

    def find(self, path: Location) -> list[Location]:
        return super().find(path) if is_file(path / DESCRIPTION) else []

    def open(self, path: Location, options: ReadOptions) -> Source:
        source = super().open(path, options)
        if PART_KEY not in source.provenance[-1] and (split := split_of_folder(path, DESCRIPTION)):
            source.provenance = [*source.provenance, split]
        return source


def _files(path: Location) -> list[Location]:
    """Return the files of tensors at a path, in the order in which people number them."""
    if not is_folder(path):
        return [path] if path.suffix.casefold() in _SUFFIXES else []
    found = [name for name in names_in(path) if name.casefold().endswith(_SUFFIXES) and not is_litter(name)]
    # A dataset's own files mean nothing without its manifest.
    found = [name for name in found if not names.SHARD.fullmatch(name.rpartition(".")[0]) and is_file(path / name)]
    return [path / name for name in sorted(found, key=_natural_order)]


def _natural_order(name: str) -> tuple[str, str]:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name), name


class _Files:
    """The files at a path. A NumPy file on its own has its rows along the first axis. In a folder, each is a row."""

    def __init__(self, path: Location, options: ReadOptions) -> None:
        self._path, self._options, self._is_folder = path, options, is_folder(path)
        self._name = printable(path.name if self._is_folder else path.stem)
        self._columns, self._provenance = _description((path if self._is_folder else path.parent) / DESCRIPTION)
        self._cache = ByteCache(_CACHE_SIZE)
        self._damage: dict[Location, str] = {}
        self._notes: list[str] = []

    def source(self) -> Source:
        path, files = self._path, _files(self._path)
        format = files[0].suffix[1:].casefold() + (" files" if self._is_folder else "")
        read = [path, path.parent / DESCRIPTION]
        source = RecordSource(format, self._name, self._rows(files), self._columns, files=read)
        skipped = [Skipped(printable(file.name), self._damage[file]) for file in files if file in self._damage]
        if not len(source):
            damage = f" {skipped[0].what}: {skipped[0].reason}." if skipped else ""
            raise DataError(f"{path} has no row that can be read.{damage}")
        source.schema, source.skipped = linked(source.schema), skipped
        source.notes, source.provenance = [*self._notes, *source.notes], self._provenance or source.provenance
        inside = (path / name for name in sorted(folders_in(path)) if not is_litter(name)) if self._is_folder else ()
        if unread := next((folder for folder in inside if may_enter(folder) and _files(folder)), None):
            example = printable(unread.name)
            source.warnings = [f"{self._name}: left out the files in folders inside it, such as {example}."]
        return source

    def _rows(self, files: list[Location]) -> Iterator[dict[str, Any]]:
        # A table is read through, so several at once would take too much memory.
        are_small = all(file.suffix.casefold() in _NUMPY for file in files)
        parts = read_each(self._path, self._attempt, files) if are_small else map(self._attempt, files)
        for done, rows in enumerate(parts, 1):
            yield from rows
            self._options.report("Scanning files", done, len(files))

    def _attempt(self, file: Location) -> list[dict[str, Any]]:
        try:
            with reading(file):
                return self._rows_in(file)
        except DamagedFileError as error:
            if not self._options.skip_damaged:
                raise
            self._damage[file] = error.cause
            return []

    def _rows_in(self, file: Location) -> list[dict[str, Any]]:
        if file.suffix.casefold() not in _NUMPY:
            return arrow_files.rows_in(file, self._cache)
        arrays = numpy_files.arrays_in(file, "tensor" if self._name in (*KEYS, _FILE_COLUMN) else self._name)
        if self._columns and arrays.keys() >= set(KEYS):
            return [self._exported_row({name: array.as_value() for name, array in arrays.items()})]
        lengths = {array.shape[:1] for array in arrays.values()}
        if self._is_folder or len(lengths) != 1 or lengths == {()}:
            row = {name: array.as_value() for name, array in arrays.items()}
            if not self._is_folder and len(lengths) > 1:
                self._notes.append(f"The arrays of {file.name} differ in their first length, so they are one row.")
            return [({_FILE_COLUMN: printable(file.name)} if self._is_folder else {}) | row] if row else []
        columns = [array.as_rows(self._cache) for array in arrays.values()]
        return [dict(zip(arrays, row, strict=True)) for row in zip(*columns, strict=True)]

    def _exported_row(self, values: dict[str, Any]) -> dict[str, Any]:
        """Return the row that the arrays of a file of `--to npz` stand for."""
        row: dict[str, Any] = dict.fromkeys(self._columns)
        for member, value in values.items():
            name = re.sub(r"%([0-7][0-9A-F])", lambda escape: chr(int(escape[1], 16)), member)  # undoes `member_of`
            column = self._columns.get(name)
            if column is None or column.is_tensor:
                row[name] = value
            elif isinstance(value, str) and is_json_in_npz(column):
                row[name] = _parsed(name, value)
            else:
                row[name] = scalar(value)
        return row


def is_json_in_npz(column: Column) -> bool:
    """Whether `--to npz` writes this column, which holds no tensors, as a JSON string."""
    return column.kind not in (*kinds.KEYS, *kinds.SCALARS)


def member_of(column_name: str) -> str:
    """Return a column's name in an `.npz`. Whoever unpacks the archive must find no path in it."""
    return re.sub(r"[%/\\:\x00-\x1f]", lambda unsafe: f"%{ord(unsafe[0]):02X}", column_name)


def _parsed(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise Damage(f"its '{name}' is not JSON") from None


def _description(path: Location) -> tuple[dict[str, Column], list[dict[str, Any]]]:
    """Return the columns and the provenance in an export's description, or nothing if there is no such file."""
    if not is_file(path):
        return {}, []
    with reading(path):
        top = Node(read_json(path))
        try:
            columns = columns_from_json(top.objects("columns").items)
        except (KeyError, TypeError, ValueError) as error:
            raise Damage(f"it does not describe columns as this gtpipe knows them ({error})") from None
        provenance = top.objects("provenance").items
        columns = completed(columns, top.objects("columns").items, provenance)
        return {column.name: column for column in columns}, provenance
