"""Some rows and columns of a source: what a `Dataset` shows, and what every command works on."""

import contextlib
import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import xxhash

from gtpipe._arguments import coerce
from gtpipe.errors import ArgumentError, DataError
from gtpipe.perception.labels.capture_values import taken
from gtpipe.perception.model.captures import Captures, CaptureValues, Source, SourceView, Wanted
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Schema
from gtpipe.perception.model.values import taken_from
from gtpipe.perception.views.scenes import record_scenes
from gtpipe.perception.views.splits import ALL, SPLIT, has_splits, rows_in, splits_of

_ROWS_PER_TABLE_CHUNK = 256
# From this share of a dataset's rows on, it is faster to read all its records and take some.
_SHARE_TO_READ_ALL = 1 / 4


@dataclass(frozen=True, eq=False)
class Subset:
    """A choice of rows and columns. Steps may still consult the other columns, so that they give the same labels."""

    whole: Source
    """The source with all its rows and columns."""
    rows: range | Array
    """Row numbers of `whole`, in the order that the user asked for. They may repeat."""
    columns: tuple[str, ...] | None = None
    """The chosen columns, or None if the user made no choice."""

    @classmethod
    def of(cls, source: Source) -> "Subset":
        """Return all rows and columns of a source."""
        return cls(source, range(len(source)))

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def offered(self) -> Schema:
        """The chosen columns, with any provisional ones."""
        return self.whole.schema if self.columns is None else self.whole.schema.select(self.columns)

    @cached_property
    def schema(self) -> Schema:
        """The columns that the user sees. Provisional ones are not among them."""
        return self.offered.confirmed()

    @cached_property
    def source(self) -> Source:
        """The chosen rows as a source, so in key order. It has all the columns."""
        source = copy.copy(self.whole)  # writers add to a source's provenance
        if self.source_rows is None:
            return source
        record_scenes(source)  # first, so that a scene does not depend on which rows are chosen
        return SomeRows(source, self.source_rows)

    @cached_property
    def source_rows(self) -> Array | None:
        """For each row of `source`, its number in `whole`. None if all rows are chosen. Raises if one repeats."""
        if isinstance(self.rows, range) and len(self) == len(self.whole):
            return None
        rows = np.sort(self.row_array())
        if len(repeats := rows[1:][rows[1:] == rows[:-1]]):
            key = self.whole.read([int(repeats[0])], []).key(0)
            raise ArgumentError(f"The selection has one capture several times: {key}. Choose each row once.")
        return None if len(rows) == len(self.whole) else rows

    def take(self, places: Array) -> "Subset":
        """Keep the rows at these places of the subset, in this order."""
        return replace(self, rows=self.row_array()[places])

    def row_array(self) -> Array:
        """Return `rows` as an array."""
        rows = self.rows
        return np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows

    def select(self, typed: str | Iterable[str]) -> "Subset":
        """Keep the columns that a user named. A provisional one becomes an ordinary one."""
        names = tuple(self.offered.find(name).name for name in ([typed] if isinstance(typed, str) else typed))
        whole = copy.copy(self.whole)
        whole.schema = Schema([*whole.schema.values(), *whole.schema.confirmed(names).values()])
        return Subset(whole, self.rows, names)

    def with_split_column(self) -> "Subset":
        """Add the column `split`, if the source has one and the choice of columns left it out."""
        if self.columns is None or not has_splits(self.whole.schema):
            return self
        return replace(self, columns=(*self.columns, SPLIT))

    def in_split(self, split: str | None) -> "Subset":
        """Keep the rows of the split that a user named. None and "all" keep every row."""
        if split is None or coerce("split", split, str).strip().casefold() == ALL:
            return self
        return self.take(rows_in(split, self.whole.schema, self.splits()))

    def for_training(self, split: str | None) -> "Subset":
        """As `in_split`, but where there are several splits one must be named, or a model would train on val."""
        if split is None and has_splits(self.whole.schema):
            names = sorted(self.splits().unique().to_pylist())
            if len(names) > 1:
                choices = ", ".join(f'split="{name}"' for name in names)
                raise ArgumentError(f'The dataset has several splits. Say which to take: {choices}, or split="{ALL}".')
        return self.in_split(split)

    def splits(self) -> pa.ChunkedArray:
        """Return each row's split."""
        schema = self.whole.schema
        return splits_of(self.records(schema.select([SPLIT] if has_splits(schema) else [])))

    def read(self, columns: Sequence[str], rows_at_once: int) -> Iterator[Captures]:
        """Read these columns of all the chosen rows, a few rows at a time."""
        for start in range(0, len(self), rows_at_once):
            rows = self.rows[start : start + rows_at_once]
            yield self.whole.read(rows if isinstance(rows, range) else rows.tolist(), columns)

    def records(self, schema: Schema) -> pa.Table:
        """Read the columns of `schema` that are not tensors, as one table."""
        return self.table(schema.records_schema())

    def table(self, fields: pa.Schema) -> pa.Table:
        """Read only the columns that have these fields, which need not include the keys."""
        names = fields.names
        # Damage may lie in rows that were not chosen, and a column may be too large to take from.
        with contextlib.suppress(DataError, pa.ArrowInvalid, pa.ArrowCapacityError):
            stored = self.whole.stored_records(names) if len(self) >= _SHARE_TO_READ_ALL * len(self.whole) else None
            if stored is not None:
                return taken_from(stored.select(names), self.rows)
        parts = [captures.records.select(names) for captures in self.read(names, _ROWS_PER_TABLE_CHUNK)]
        return pa.concat_tables(parts) if parts else fields.empty_table()


class SomeRows(SourceView):
    """The rows of a source that have these numbers, which ascend."""

    def __init__(self, inner: Source, rows: Array) -> None:
        super().__init__(inner, inner.schema, {"rows": xxhash.xxh3_128_hexdigest(rows.tobytes())})
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def stored_records(self, columns: Sequence[str]) -> pa.Table:
        return Subset(self._inner, self._rows).records(self._inner.schema.select(columns))

    def stored_values(self, columns: Sequence[str], wanted: Wanted) -> CaptureValues | None:
        values = self._inner.stored_values(columns, wanted)
        return values and taken(values, self._rows)

    def read(self, rows: Sequence[int], columns: Sequence[str]) -> Captures:
        return self._inner.read(self._rows[np.asarray(rows, np.int64)].tolist(), columns)
