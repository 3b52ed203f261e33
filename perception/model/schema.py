"""Columns and schemas: what a source holds, known before any pixel is read."""

from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence, ValuesView
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from gtpipe._enums import NamedEnum
from gtpipe.errors import ArgumentError, UnknownColumnError, suggest
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import ElementType
from gtpipe.perception.model.kinds import Kind
from gtpipe.perception.model.provenance import Provenance


class LabelTable(NamedEnum):
    """Where a column's labels come from, which decides the class numbers that a trainer gets."""

    DECLARED = "declared"
    """The source lists every class. They are numbered in the order of their ids, without gaps."""
    SEEN = "seen"
    """Only the classes that some row shows are known. Gaps between the ids are kept for the others."""
    PINNED = "pinned"
    """The user gave the classes. The ids count from 1, and gaps are kept."""
    EXACT = "exact"
    """The user gave the numbers. A class's id is its number in every format."""


@dataclass(frozen=True)
class Column:
    """One column's name and meaning."""

    name: str
    kind: Kind
    """What it means, such as `depth` or `boxes2d`. That decides how steps move it."""
    element_type: ElementType | None = None
    """None unless the column holds tensors."""
    shape: tuple[int | None, ...] = ()
    """One capture's tensor, with None for a length that varies by row."""
    dims: tuple[str, ...] = ()
    """"height", "width" or "channel" for each axis of a tensor that lies over the frame; else empty."""
    units: str | None = None
    """Such as "m" or "px"."""
    axes: str | None = None
    """The convention and the space of 3D values, such as "unity_camera"."""
    encoding: str | None = None
    """How the values stand for what they mean, such as "srgb"."""
    labels: Mapping[int, str] = field(default_factory=dict)
    """The name of each class, by its label id."""
    objects: str | None = None
    """For an instance mask, the column that lists its objects."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """JSON values from the source, such as a keypoint template or a palette."""
    label_table: LabelTable = LabelTable.DECLARED
    """Where `labels` comes from, which decides the class numbers that a trainer gets."""
    camera: str | None = None
    """The camera column that it belongs to, where a row has several."""
    mask: str | None = None
    """For objects, the instance mask that paints them, where a row has several."""
    tight: bool = False
    """For 2D boxes: known not to exceed their objects' own pixels, but for what a resize has lost of those."""
    derived_from: str | None = None
    """The column that a step computed it from."""
    superseded_by: str | None = None
    """A column that describes the same thing and was changed later, so that this one is out of date."""
    provisional: bool = False
    """An alpha column that was opaque wherever the reader looked. Users are not shown it, and a sink keeps it
    only if some row turns out to be transparent."""
    provenance: Provenance = field(default=(), compare=False, repr=False)
    """On the `run` column of a `Dataset`: its provenance, so that rows written with this column keep their history.
    It is never stored."""

    @classmethod
    def of_kind(
        cls, name: str, kind: Kind, height: int | None = None, width: int | None = None, **fields: Any
    ) -> "Column":
        """A column as a reader delivers `kind`, for frames of that size."""
        fields = {"units": kind.units, "axes": kind.axes, "encoding": kind.encoding, **fields}
        if kind.element_type is None:
            return cls(name, kind, **fields)
        sizes = {kinds.HEIGHT: height, kinds.WIDTH: width}
        if kind.channels:
            sizes[kinds.CHANNEL] = kind.channels
        return cls(name, kind, kind.element_type, tuple(sizes.values()), tuple(sizes), **fields)

    @property
    def rank(self) -> int:
        """The number of axes of one capture's tensor."""
        return len(self.shape)

    @property
    def is_tensor(self) -> bool:
        """Whether it holds tensors, and not records or single values."""
        return self.element_type is not None


KEY_COLUMNS = (
    Column("run", kinds.TEXT_KEY),
    Column("sequence", kinds.NUMBER_KEY),
    Column("step", kinds.NUMBER_KEY),
    Column("sensor", kinds.TEXT_KEY),
)
KEYS = tuple(column.name for column in KEY_COLUMNS)


def match_name(typed: str, known: Collection[str]) -> str | None:
    """The known name that a typed one means, whatever its letter case and the spaces around it."""
    if typed in known:
        return typed
    alike = [name for name in known if name.casefold() == str(typed).strip().casefold()]
    return alike[0] if len(alike) == 1 else None


def only(columns: Sequence[Column], remedy: str) -> Column | None:
    """The one candidate, or None if there is none. It never takes the first of several, but raises."""
    if len(columns) > 1:
        raise ArgumentError(f"Several columns fit: {', '.join(column.name for column in columns)}. {remedy}")
    return columns[0] if columns else None


class Schema(Mapping[str, Column]):
    """Columns by name, in order. The four key columns always come first."""

    def __init__(self, columns: Iterable[Column]) -> None:
        self._columns = {column.name: column for column in (*KEY_COLUMNS, *columns)}

    def __getitem__(self, name: str) -> Column:
        if name not in self._columns:
            raise UnknownColumnError(f"There is no column '{name}'. {suggest(str(name), self._columns)}")
        return self._columns[name]

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def values(self) -> ValuesView[Column]:
        return self._columns.values()  # Mapping's own makes a Python call for each column

    def __repr__(self) -> str:
        return f"Schema({', '.join(self._columns)})"

    def select(self, names: Iterable[str]) -> "Schema":
        """A schema of the keys and the named columns."""
        return Schema(self[name] for name in names)

    def of_kind(self, *wanted: Kind) -> list[Column]:
        """The columns of any of these kinds."""
        return [column for column in self.values() if column.kind in wanted]

    @property
    def provisional(self) -> frozenset[str]:
        """The names of the provisional columns."""
        return frozenset(column.name for column in self.values() if column.provisional)

    def confirmed(self, names: Container[str] = ()) -> "Schema":
        """The schema with these provisional columns made ordinary, and without the other provisional ones."""
        kept = (column for column in self.values() if not column.provisional or column.name in names)
        return Schema(replace(column, provisional=False) for column in kept)

    def find(self, typed: str) -> Column:
        """The column that a user means by `typed`, whatever its letter case and the spaces around it."""
        return self._columns.get(typed) or self[match_name(typed, self) or typed]

    def records_schema(self) -> pa.Schema:
        """The Arrow schema of the columns that are not tensors."""
        return pa.schema({column.name: column.kind.arrow_type for column in self.values() if not column.is_tensor})
