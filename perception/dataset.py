"""A source as Python users see it: a sequence of captures."""

import operator
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, SupportsIndex, overload

import pyarrow as pa

from gtpipe._arguments import coerce
from gtpipe._integers import ceil_div
from gtpipe.errors import ArgumentError, ArgumentTypeError, GtpipeWarning, OutOfRangeError
from gtpipe.perception.labels.object_table import join_objects, listed_in, object_columns
from gtpipe.perception.model.captures import Captures, Cell, Source
from gtpipe.perception.model.kinds import JSON
from gtpipe.perception.model.schema import Schema
from gtpipe.perception.model.tensor import Tensor
from gtpipe.perception.model.values import python_value
from gtpipe.perception.readers.registry import OnError, Paths, open_source
from gtpipe.perception.readers.solo.custom_fields import CUSTOM_HOLDERS, custom_lists
from gtpipe.perception.views.declarations import Kinds
from gtpipe.perception.views.splits import ALL, SPLIT, SomeRows, has_splits, rows_in, splits_of

_ROWS_PER_STEP = 16
_SHOWN_IN_A_NOTEBOOK = 4
_ROWS_PER_TABLE_CHUNK = 256


def open(
    src: Paths,
    *,
    columns: Iterable[str] | None = None,
    split: str | None = None,
    on_error: str = "stop",
    tensors: Sequence[str] | Mapping[str, str] = (),
    kinds: Kinds | None = None,
) -> "Dataset":
    """Open a Perception run, a folder of runs, a gtpipe dataset or files of tensors; or a list of these, merged.

    Args:
        columns: which to show besides the keys. By default, all.
        split: take only the captures of this split, such as "val". By default, or with "all", every capture.
        on_error: "stop" at a file that is found damaged on opening, or "skip" it with a warning.
        tensors: columns to make of tensors that SOLO wrote as base64, as in ["pose=Float:4x4"].
        kinds: what columns mean, as in {"photo": "rgb"}, so that steps move them.
    """
    skips = coerce("on_error", on_error, OnError) is OnError.SKIP
    source = open_source(src, skip_damaged=skips, tensors=tensors, kinds=kinds)
    dataset = Dataset(source, columns=columns)._in_split(split)
    if skips and source.skipped:
        (what, reason), *others = source.skipped
        more = f", and {len(others):,} more" if others else ""
        warnings.warn(f"Left out {what}: {reason}{more}.", GtpipeWarning, stacklevel=2)
    for message in dataset._source.warnings:
        warnings.warn(message, GtpipeWarning, stacklevel=2)
    return dataset


class Dataset:
    """Captures in key order. `dataset[i]` is a mapping from column name to value; a slice is a view."""

    def __init__(self, source: Source, rows: range | None = None, columns: Iterable[str] | None = None) -> None:
        self._source = source
        self._rows = range(len(source)) if rows is None else rows
        if columns is None:
            self._schema = source.schema.confirmed()
        else:
            names = [source.schema.find(name).name for name in ([columns] if isinstance(columns, str) else columns)]
            self._schema = source.schema.select(names).confirmed(names)

    @property
    def schema(self) -> Schema:
        """What each column means, by name."""
        return self._schema

    @property
    def columns(self) -> list[str]:
        return list(self._schema)

    def labels(self, column: str) -> dict[int, str]:
        """The name of each label id of that column."""
        return dict(self._schema[column].labels)

    def table(self) -> pa.Table:
        """A row per capture, with every column but the tensors. `metrics` and `extras` are JSON text."""
        return self._records(self._schema)

    def objects(self) -> pa.Table:
        """A row per object and capture: the keys, `instance_id`, and the fields of every list of objects.

        An object that a list lacks has nulls for that list's fields. A field that several columns have is
        named `<column>_<field>`, except that columns which share a label table share `label_id` and `label`.
        Fields that custom labelers and metrics give their objects come last.
        """
        columns = object_columns(self._schema)
        holders = [each for each in self._schema.of_kind(JSON) if each.name in CUSTOM_HOLDERS]
        captures = self._records(Schema([*columns, *holders]))
        return join_objects(captures, [*(listed_in(captures, each) for each in columns), *custom_lists(captures)])

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: SupportsIndex) -> Mapping[str, Any]: ...
    @overload
    def __getitem__(self, index: slice) -> "Dataset": ...
    def __getitem__(self, index: SupportsIndex | slice) -> "Mapping[str, Any] | Dataset":
        try:
            if isinstance(index, slice):
                return Dataset(self._source, self._rows[index], self._schema)
            row = self._rows[operator.index(index)]
        except IndexError:
            raise OutOfRangeError(f"There is no row {index}: the dataset has {len(self)}.") from None
        except (TypeError, ValueError):
            raise ArgumentTypeError(
                f"A dataset takes a row number or a slice, but got {index!r}. "
                "For a column, use dataset[row][name] or dataset.table()."
            ) from None
        return Row(self._schema, self._source.read([row], self.columns), 0)

    def __iter__(self) -> Iterator[Mapping[str, Any]]:
        for captures in self._read(self.columns, _ROWS_PER_STEP):
            for row in range(len(captures)):
                yield Row(self._schema, captures, row)

    def __repr__(self) -> str:
        return f"Dataset({self._source.format}, {len(self)} captures: {', '.join(self._schema)})"

    def _repr_html_(self) -> str:
        from gtpipe.perception.display.notebook import dataset_html

        some = self[:: max(ceil_div(len(self), _SHOWN_IN_A_NOTEBOOK), 1)]
        return dataset_html(f"{len(self):,} captures ({self._source.format})", self._schema, some)

    def _in_split(self, split: str | None) -> "Dataset":
        if split is None or coerce("split", split, str).strip().casefold() == ALL:
            return self
        places = rows_in(split, self._source.schema, self._splits())
        return Dataset(SomeRows(self._source, self._rows.start + places * self._rows.step), columns=self._schema)

    def _for_training(self, split: str | None) -> "Dataset":
        """The rows of a split. It has to be named where there are several, or a model would train on val."""
        if split is None and has_splits(self._source.schema) and len(names := self._splits().unique()) > 1:
            choices = ", ".join(f'split="{name}"' for name in sorted(names.to_pylist()))
            raise ArgumentError(f'The dataset has several splits. Say which to take: {choices}, or split="{ALL}".')
        return self._in_split(split)

    def _with_split_column(self) -> "Dataset":
        """The same rows with their splits, even if `columns` left those out."""
        if not has_splits(self._source.schema):
            return self
        return Dataset(self._source, self._rows, [*self._schema, SPLIT])

    def _splits(self) -> pa.ChunkedArray:
        schema = self._source.schema
        return splits_of(self._records(schema.select([SPLIT] if has_splits(schema) else [])))

    def _read(self, columns: Sequence[str], rows_at_once: int) -> Iterator[Captures]:
        for start in range(0, len(self), rows_at_once):
            yield self._source.read(self._rows[start : start + rows_at_once], columns)

    def _records(self, schema: Schema) -> pa.Table:
        arrow_schema = schema.records_schema()
        names = arrow_schema.names
        parts = [captures.records.select(names) for captures in self._read(names, _ROWS_PER_TABLE_CHUNK)]
        return pa.concat_tables(parts) if parts else arrow_schema.empty_table()


class Row(Mapping[str, Any]):
    """One capture. A value is decoded when it is first asked for."""

    def __init__(self, schema: Schema, captures: Captures, row: int) -> None:
        self._schema, self._captures, self._row = schema, captures, row
        self._values: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            column = self._schema[name]
            if column.is_tensor:
                cell = self._cell(name)
                self._values[name] = None if cell is None else Tensor.from_numpy(cell.read())
            else:
                self._values[name] = python_value(column, self._captures.records[name][self._row])
        return self._values[name]

    def __contains__(self, name: object) -> bool:
        return name in self._schema

    def __iter__(self) -> Iterator[str]:
        return iter(self._schema)

    def __len__(self) -> int:
        return len(self._schema)

    def __reduce__(self) -> tuple[Any, ...]:
        # A data loader's worker sends rows to its parent, and should be the one that decodes them.
        return dict, (dict(self),)

    def __repr__(self) -> str:
        return f"Capture({self._captures.key(self._row)}: {', '.join(self._schema)})"

    def _repr_html_(self) -> str:
        from gtpipe.perception.display.notebook import capture_html

        return capture_html(self._schema, self)

    def _cell(self, name: str) -> Cell | None:
        return self._captures.tensors[name][self._row]

    def _has(self, name: str) -> bool:
        """Whether the value is not null. It decodes nothing."""
        return bool(
            self._cell(name) if self._schema[name].is_tensor else self._captures.records[name][self._row].is_valid
        )

    def _only(self, schema: Schema) -> "Row":
        return Row(schema, self._captures, self._row)
