"""A file of tensors, or a folder of them, as a source."""

import json
import re
from collections.abc import Iterator
from typing import Any

from gtpipe.errors import DataError
from gtpipe.perception.io.json_fields import Node
from gtpipe.perception.io.locations import (
    Location,
    absolute,
    folders_in,
    is_file,
    is_folder,
    may_enter,
    names_in,
    read_each,
)
from gtpipe.perception.io.source_files import (
    Damage,
    DamagedFileError,
    fingerprint_of,
    is_litter,
    printable,
    read_json,
    reading,
)
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Progress, Skipped, Source
from gtpipe.perception.model.schema import KEYS, Column
from gtpipe.perception.readers.base import Reader, ReadOptions, Scope
from gtpipe.perception.readers.export_folders import split_of_folder
from gtpipe.perception.readers.tensors import arrow_files, numpy_files
from gtpipe.perception.readers.tensors.rows import RowsSource
from gtpipe.perception.store import names
from gtpipe.perception.store.manifest import columns_from_json
from gtpipe.perception.store.older_columns import completed
from gtpipe.perception.views.declarations import linked
from gtpipe.perception.views.splits import PART_KEY

_NUMPY = ".npy", ".npz"
SUFFIXES = *_NUMPY, ".arrow", ".feather", ".ipc", ".parquet"
DESCRIPTION = "gtpipe-columns.json"
"""Beside the files of `--to npz`: what their columns mean, and where the data came from."""
_FILE_COLUMN = "file"


class TensorFilesReader(Reader):
    """A NumPy, Arrow or Parquet file, or a folder of them."""

    looks_for = f"files of tensors ({', '.join(SUFFIXES)})"
    scope = Scope.LOOSE

    def find(self, path: Location) -> list[Location]:
        return [path] if _files(path) else []

    def open(self, path: Location, options: ReadOptions) -> Source:
        return _FilesSource(absolute(path), options.skip_damaged, options.progress)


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
    """In the order in which people number them."""
    if not is_folder(path):
        return [path] if path.suffix.casefold() in SUFFIXES else []
    found = [name for name in names_in(path) if name.casefold().endswith(SUFFIXES) and not is_litter(name)]
    # A dataset's own files mean nothing without its manifest.
    found = [name for name in found if not names.SHARD.fullmatch(name.rpartition(".")[0]) and is_file(path / name)]
    return [
        path / name for name in sorted(found, key=lambda name: (re.sub(r"\d+", lambda n: n[0].zfill(20), name), name))
    ]


class _FilesSource(RowsSource):
    """A NumPy file that is given on its own holds its rows along the first axis. In a folder, each is one row."""

    def __init__(self, path: Location, skip_damaged: bool, progress: Progress | None) -> None:
        self._path, self._is_folder, self._cache = path, is_folder(path), arrow_files.new_cache()
        self._name = printable(path.name if self._is_folder else path.stem)
        self._columns, provenance = _description((path if self._is_folder else path.parent) / DESCRIPTION)
        damaged: dict[Location, str] = {}
        self._shape_notes: list[str] = []
        files = _files(path)

        def rows_in(file: Location) -> list[dict[str, Any]]:
            try:
                with reading(file):
                    return self._rows_in(file)
            except DamagedFileError as error:
                if not skip_damaged:
                    raise
                damaged[file] = error.cause
                return []

        def rows() -> Iterator[dict[str, Any]]:
            # A table is read through, so several at once would take too much memory.
            are_small = all(file.suffix.casefold() in _NUMPY for file in files)
            for done, found in enumerate(read_each(path, rows_in, files) if are_small else map(rows_in, files), 1):
                yield from found
                if progress:
                    progress("Scanning files", done, len(files))

        super().__init__(files[0].suffix[1:].casefold() + " files" * self._is_folder, self._name, rows(), self._columns)
        self.schema = linked(self.schema)
        skipped = [Skipped(printable(file.name), damaged[file]) for file in files if file in damaged]
        if not len(self):
            damage = f" {skipped[0].what}: {skipped[0].reason}." if skipped else ""
            raise DataError(f"{path} has no row that can be read.{damage}")
        self.skipped, self.notes = skipped, [*self._shape_notes, *self.notes]
        if self._is_folder and (
            unread := [
                name
                for name in sorted(folders_in(path))
                if not is_litter(name) and may_enter(path / name) and _files(path / name)
            ]
        ):
            self.warnings = [f"{self._name}: left out the files in folders inside it, such as {printable(unread[0])}."]
        self.provenance = provenance or self.provenance

    def fingerprint(self) -> str:
        return fingerprint_of([self._path, self._path.parent / DESCRIPTION])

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
                self._shape_notes.append(
                    f"The arrays of {file.name} differ in their first length, so they are one row."
                )
            return [({_FILE_COLUMN: printable(file.name)} if self._is_folder else {}) | row] if row else []
        columns = [array.as_rows() for array in arrays.values()]
        return [dict(zip(arrays, row, strict=True)) for row in zip(*columns, strict=True)]

    def _exported_row(self, values: dict[str, Any]) -> dict[str, Any]:
        row: dict[str, Any] = dict.fromkeys(self._columns)
        for member, value in values.items():
            name = _column_of(member)
            column = self._columns.get(name)
            if column is None or column.is_tensor:
                row[name] = value
            elif not isinstance(value, str):
                row[name] = value.read().item() if hasattr(value, "read") and not value.shape else value
            else:
                row[name] = _parsed(name, value) if is_json_in_npz(column) else value
        return row


def is_json_in_npz(column: Column) -> bool:
    return column.kind not in (*kinds.KEYS, *kinds.SCALARS)


def member_of(column_name: str) -> str:
    """A column's key in an `.npz`. Whoever unpacks the archive must find no path in it."""
    return re.sub(r"[%/\\:\x00-\x1f]", lambda unsafe: f"%{ord(unsafe[0]):02X}", column_name)


def _column_of(member: str) -> str:
    return re.sub(r"%([0-7][0-9A-F])", lambda escape: chr(int(escape[1], 16)), member)


def _parsed(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise Damage(f"its '{name}' is not JSON") from None


def _description(path: Location) -> tuple[dict[str, Column], list[dict[str, Any]]]:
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
