"""The manifest: the one file that says what a dataset is made of."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import xxhash

from gtpipe._enums import NamedEnum
from gtpipe.errors import DataError
from gtpipe.perception.io.limits import MAX_RANK
from gtpipe.perception.io.storage import Storage, StoredFile
from gtpipe.perception.model.captures import Skipped
from gtpipe.perception.model.element_type import ElementType
from gtpipe.perception.model.kinds import KINDS, SEMANTIC
from gtpipe.perception.model.provenance import Provenance
from gtpipe.perception.model.schema import KEY_COLUMNS, Column, LabelTable, Schema
from gtpipe.perception.store import names
from gtpipe.perception.store.older_columns import completed

FORMAT_VERSION = 2

_Value = TypeVar("_Value")

_compact = json.JSONEncoder(separators=(",", ":")).encode


class Layout(NamedEnum):
    """How tensors are stored: images as tiles and the rest with zstd, all with zstd, or as Arrow's own tensor types."""

    PACKED = "packed"
    COMPACT = "compact"
    PLAIN = "plain"


_CODECS = {Layout.PACKED: "tiles", Layout.COMPACT: "zstd_bands", Layout.PLAIN: "raw"}
_ELEMENT_TYPES = {str(element_type): element_type for element_type in ElementType}
_OPTIONAL_STRINGS = "units", "axes", "encoding", "objects", "camera", "mask", "derived_from", "superseded_by"
_LABEL_TABLES = {table.value: table for table in LabelTable}


class ByteRange(NamedTuple):
    """A part of a file, and its checksum."""

    offset: int
    length: int
    checksum: int


class Shard(NamedTuple):
    """Consecutive rows and their files."""

    name: str
    rows: int
    captures: StoredFile
    tail_size: int
    tail_checksum: int
    """Of the last `tail_size` bytes of the Parquet file, which vouch for the rest."""
    tensors: dict[str, StoredFile]
    """By stored name. A column that is null throughout the shard has no file."""
    values: ByteRange | None = None
    """Where the Parquet file has the captures' values, if it has them."""
    lacks: tuple[str, ...] = ()
    """The stored names of the columns that were added after it was written. They are null in its rows."""

    @property
    def files(self) -> list[StoredFile]:
        """The Parquet file, and then the tensor files."""
        return [self.captures, *self.tensors.values()]


@dataclass(frozen=True)
class Manifest:
    """A finished dataset."""

    layout: Layout
    schema: Schema
    stored_names: Mapping[str, str]
    shards: Sequence[Shard]
    provenance: Provenance
    skipped: Sequence[Skipped]
    lacks_objects: bool = False
    """Whether its labels are known to be all empty."""
    format_version: int = FORMAT_VERSION
    order: Sequence[tuple[int, int]] = ()
    """If the shards' rows are not in key order: the start and the length of each span of them, in that order."""

    def encode(self) -> bytes:
        """Make the content of the manifest's file."""
        fields: dict[str, Any] = {
            "format_version": self.format_version,
            "layout": self.layout.value,
            "codec": _CODECS[self.layout],
            "columns": [
                column_to_json(each) | {"stored_name": self.stored_names[name]} for name, each in self.schema.items()
            ],
            "provenance": [dict(record) for record in self.provenance],
            "skipped": [entry._asdict() for entry in self.skipped],
        }
        if self.lacks_objects:
            fields["lacks_objects"] = True
        if self.order:
            fields["order"] = list(self.order)
        shards = ",".join(map(shard_to_text, self.shards))
        body = f'{_compact(fields)[1:-1]},"shards":[{shards}]}}\n'.encode()
        return _first_line(body) + b"\n" + body


class _UnknownError(ValueError):
    """The manifest uses something that a later release added."""


def load_manifest(storage: Storage) -> Manifest:
    """Read and verify the newest manifest. Raises DataError if there is none."""
    if manifest := newest_manifest(storage):
        return manifest
    if is_unfinished(storage):
        raise DataError(
            f"{storage.root} was never finished: the job that writes it was stopped, or is still going. "
            "Run the same command again to resume it."
        )
    if found := manifest_names(storage):
        raise storage.damaged(found[0], "it is empty")
    raise DataError(f"{storage.root} has no manifest, so it is no gtpipe dataset. Check the path.")


def newest_manifest(storage: Storage) -> Manifest | None:
    """Read and verify the newest manifest, if there is one."""
    for name in manifest_names(storage):
        # An empty one only reserves its name, on a drive without hard links.
        if content := storage.read(name):
            return _decode(content, storage, name)
    return None


def manifest_names(storage: Storage) -> list[str]:
    """List the manifests, newest first."""
    return sorted(filter(names.MANIFEST.fullmatch, storage.list(names.MANIFESTS, deep=False)), reverse=True)


def is_unfinished(storage: Storage) -> bool:
    """Whether a writer has begun here and has not ended."""
    return any(map(names.MARKER.fullmatch, storage.list(deep=False)))


def _first_line(body: bytes) -> bytes:
    return f'{{"format":"gtpipe","checksum":"{xxhash.xxh3_64_hexdigest(body)}",'.encode()


def _decode(content: bytes, storage: Storage, name: str) -> Manifest:
    # Git and editors on Windows change the line ends of what looks like text.
    first_line, _, body = content.replace(b"\r\n", b"\n").partition(b"\n")
    try:
        fields = json.loads(content)
        # The version comes first, because a later one may be checked in another way.
        if (version := _count(fields["format_version"])) > FORMAT_VERSION:
            raise _UnknownError(f"format version {version}")
        if first_line != _first_line(body):
            raise ValueError("its checksum does not match")
        return _manifest(fields)
    except _UnknownError as error:
        raise DataError(
            f"{storage.root / name} uses {error}, which this gtpipe does not know. Upgrade gtpipe."
        ) from None
    except json.JSONDecodeError as error:
        raise storage.damaged(name, f"its JSON is broken or cut off at byte {error.pos:,}") from error
    except KeyError as error:
        raise storage.damaged(name, f"it lacks the key {error}") from error
    except (ValueError, TypeError, RecursionError) as error:
        raise storage.damaged(name, str(error)) from error


def _manifest(fields: Any) -> Manifest:
    layout = _known("layout", fields["layout"], {layout.value: layout for layout in Layout})
    if fields["format_version"] == 1 and layout is Layout.PACKED:
        layout = Layout.COMPACT  # it has this name from version 2 on
    _known("codec", fields["codec"], {_CODECS[layout]: layout})
    columns = columns_from_json(fields["columns"])
    stored = {column["name"]: _safe(column["stored_name"], names.STORED_NAME) for column in fields["columns"]}
    if len(set(stored.values())) != len(columns):
        raise ValueError("two columns have the same name")
    provenance = tuple(_typed(record, dict) for record in fields["provenance"])
    shards = [_shard(shard) for shard in _typed(fields["shards"], list)]
    return Manifest(
        layout,
        Schema(completed(columns, fields["columns"], provenance)),
        stored,
        shards,
        provenance,
        tuple(Skipped(_typed(each["what"], str), _typed(each["reason"], str)) for each in fields["skipped"]),
        fields.get("lacks_objects") is True,
        fields["format_version"],
        _order(fields.get("order", []), sum(shard.rows for shard in shards)),
    )


def _order(entries: Any, rows: int) -> list[tuple[int, int]]:
    spans = [(_count(start), _count(length)) for start, length in _typed(entries, list)]
    ends = [0, *(start + length for start, length in sorted(spans))]
    if spans and ends != [*sorted(start for start, _ in spans), rows]:
        raise ValueError("its order does not have each row once")
    return spans


def column_to_json(column: Column) -> dict[str, Any]:
    """Describe a column as the manifest stores it."""
    return {
        "name": column.name,
        "kind": column.kind.name,
        "element_type": str(column.element_type) if column.is_tensor else None,
        "shape": [None if length is None else int(length) for length in column.shape],
        "dims": column.dims,
        "units": column.units,
        "axes": column.axes,
        "encoding": column.encoding,
        "labels": [(int(label_id), label) for label_id, label in column.labels.items()],
        "objects": column.objects,
        "details": dict(column.details),
        "label_table": column.label_table.value,
        "camera": column.camera,
        "mask": column.mask,
        "tight": column.tight,
        "derived_from": column.derived_from,
        "superseded_by": column.superseded_by,
    }


def columns_from_json(entries: Any) -> list[Column]:
    """Parse the columns that `column_to_json` described. Raises KeyError, TypeError or ValueError."""
    columns = list(map(_column, _typed(entries, list)))
    keys = [(column.name, column.kind) for column in KEY_COLUMNS]
    if [(column.name, column.kind) for column in columns[: len(keys)]] != keys:
        raise ValueError("its first columns are not the keys")
    return columns


def _column(fields: Any) -> Column:
    element_type = fields["element_type"]
    given = [name for name in _OPTIONAL_STRINGS if fields.get(name) is not None]
    strings: dict[str, Any] = {name: _typed(fields[name], str) for name in given}
    column = Column(
        name=_typed(fields["name"], str),
        kind=_known("column kind", fields["kind"], KINDS),
        element_type=None if element_type is None else _known("element type", element_type, _ELEMENT_TYPES),
        shape=tuple(None if length is None else _count(length) for length in fields["shape"]),
        dims=tuple(_typed(dim, str) for dim in fields["dims"]),
        labels={_typed(label_id, int): _typed(label, str) for label_id, label in fields["labels"]},
        details=_typed(fields["details"], dict),
        label_table=_known("label table", fields.get("label_table", "declared"), _LABEL_TABLES),
        tight=_typed(fields.get("tight", False), bool),
        **strings,
    )
    if fault := column_fault(column):
        raise ValueError(fault)
    return column


def column_fault(column: Column) -> str | None:
    """Say why the format cannot hold this column, if it cannot."""
    if column.is_tensor != (column.kind.arrow_type is None):
        return f"column '{column.name}' has kind {column.kind} and element type {column.element_type}"
    if column.kind == SEMANTIC and not _is_palette(column.details.get("palette", {})):
        return f"column '{column.name}' has a palette that is not four bytes for each name"
    if type(column.details.get("template", {})) is not dict:
        return f"column '{column.name}' has a template that is not an object"
    if len(column.shape) > MAX_RANK:
        return f"column '{column.name}' has more than {MAX_RANK} axes"
    if column.dims and len(column.dims) != len(column.shape):
        return f"column '{column.name}' has shape {column.shape} but the axes {column.dims}"
    return None


def _is_palette(palette: Any) -> bool:
    return isinstance(palette, Mapping) and all(
        type(color) is list and len(color) == 4 and all(type(part) is int and 0 <= part < 256 for part in color)
        for color in palette.values()
    )


def shard_to_text(shard: Shard) -> str:
    """Encode a shard as JSON. A string takes a fifth of the memory, and a writer holds every shard's."""
    tail = {"tail_size": shard.tail_size, "tail_checksum": f"{shard.tail_checksum:016x}"}
    fields: dict[str, Any] = {
        "name": shard.name,
        "rows": shard.rows,
        "captures": _file_json(shard.captures) | tail,
        "tensors": {stored: _file_json(file) for stored, file in shard.tensors.items()},
    }
    if shard.values:
        fields["values"] = shard.values._asdict() | {"checksum": f"{shard.values.checksum:016x}"}
    if shard.lacks:
        fields["lacks"] = shard.lacks
    return _compact(fields)


def shard_from_text(text: str) -> Shard:
    """Parse what `shard_to_text` made."""
    return _shard(json.loads(text))


def _shard(fields: Any) -> Shard:
    name, captures = _safe(fields["name"], names.SHARD), fields["captures"]
    tensors = {
        stored: _file(names.tensor_file(_safe(stored, names.STORED_NAME), name), file)
        for stored, file in _typed(fields["tensors"], dict).items()
    }
    tail = _count(captures["tail_size"]), int(captures["tail_checksum"], 16)
    values = None
    if place := fields.get("values"):
        values = ByteRange(_count(place["offset"]), _count(place["length"]), int(place["checksum"], 16))
    lacks = tuple(_safe(stored, names.STORED_NAME) for stored in _typed(fields.get("lacks", []), list))
    file = _file(names.captures_file(name), captures)
    return Shard(name, _count(fields["rows"]), file, *tail, tensors, values, lacks)


def _file_json(file: StoredFile) -> dict[str, Any]:
    return {"size": file.size, "checksum": f"{file.checksum:016x}"}


def _file(name: str, fields: Any) -> StoredFile:
    return StoredFile(name, _count(fields["size"]), int(fields["checksum"], 16))


def _typed(value: Any, expected: type[_Value]) -> _Value:
    if type(value) is not expected:
        raise TypeError(f"{value!r:.60} is no {expected.__name__}")
    return value


def _count(value: Any) -> int:
    count = _typed(value, int)
    if not 0 <= count < 2**48:
        raise ValueError(f"{value!r:.60} is no possible size")
    return count


def _safe(value: Any, pattern: re.Pattern[str]) -> str:
    name = _typed(value, str)
    if not pattern.fullmatch(name):
        raise ValueError(f"{value!r:.60} cannot name a file of a dataset")
    return name


def _known(what: str, value: Any, choices: Mapping[str, _Value]) -> _Value:
    if _typed(value, str) not in choices:
        raise _UnknownError(f"the {what} {value!r:.60}")
    return choices[value]
