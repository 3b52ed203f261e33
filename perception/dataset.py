"""A source as Python users see it: a sequence of captures."""

import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, SupportsIndex, TypeAlias, cast, overload

import numpy as np
import pyarrow as pa

from gtpipe._integers import ceil_div
from gtpipe.errors import ArgumentTypeError, OutOfRangeError
from gtpipe.perception.io.locations import PathLike
from gtpipe.perception.labels.object_table import join_objects, listed_in, object_columns
from gtpipe.perception.model.captures import Captures
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.kinds import JSON
from gtpipe.perception.model.schema import Column, Schema, match_name
from gtpipe.perception.model.tensor import Tensor
from gtpipe.perception.model.tensor_column import LazyTensor
from gtpipe.perception.model.values import python_value
from gtpipe.perception.readers.base import skips_damage
from gtpipe.perception.readers.common.sources import Sources
from gtpipe.perception.views.custom_fields import CUSTOM_HOLDERS, custom_lists
from gtpipe.perception.views.declarations import Kinds
from gtpipe.perception.views.embedded_tensors import TensorDeclarations
from gtpipe.perception.views.metadata import metadata
from gtpipe.perception.views.subset import Subset
from gtpipe.perception.views.where import where

_ROWS_PER_READ = 16
_SHOWN_IN_A_NOTEBOOK = 4

RowChoice: TypeAlias = Sequence[int] | Array
"""Row numbers, or a boolean for each row."""


class Dataset:
    """A read-only sequence of captures, made by `gtpipe.open`.

    A capture is what one camera saw at one step, and captures are in key order: by `run`, `sequence`, `step`
    and `sensor`. `dataset[i]` is a `Row`. `dataset[10:20]`, `dataset[[0, 5, 7]]` and `dataset[mask]` are each another
    `Dataset`. No pixel is read until a row is asked for it. A dataset can be pickled, and can be given as `src`
    wherever a path can.
    """

    def __init__(self, subset: Subset) -> None:
        self._subset = subset

    @cached_property
    def schema(self) -> Schema:
        """A mapping from each column's name to its description: kind, element type, shape, units and labels."""
        # The column `run` tells `gtpipe.write` where rows that are written with this schema come from.
        schema = self._subset.schema
        return Schema([*schema.values(), replace(schema["run"], provenance=self._subset.whole.provenance)])

    @property
    def columns(self) -> list[str]:
        """The names of the columns, starting with the four keys."""
        return list(self.schema)

    def labels(self, column: str) -> dict[int, str]:
        """Return a column's label table.

        Args:
            column: the column's name, in any letter case.

        Returns:
            The name of each label id. It is empty for a column without classes.

        Raises:
            UnknownColumnError: there is no such column.
        """
        return dict(self.schema.find(column).labels)

    def table(self) -> pa.Table:
        """Read everything but the tensors.

        Returns:
            An Arrow table with a row for each capture. `metrics` and `extras` are JSON strings.

        Raises:
            DataError: a file is damaged.
        """
        return self._subset.records(self.schema)

    def objects(self) -> pa.Table:
        """Read the labels of all objects, joined by instance id.

        An object that a list lacks has nulls for that list's fields. A field that several columns have is
        named `<column>_<field>`, except that columns which share a label table share `label_id` and `label`.
        Fields that custom labelers and metrics give their objects come last.

        Returns:
            An Arrow table with a row for each object of each capture: the keys, `instance_id`, and the fields of
            every list of objects.

        Raises:
            DataError: a file is damaged.
        """
        columns = object_columns(self.schema)
        holders = [column for column in self.schema.of_kind(JSON) if column.name in CUSTOM_HOLDERS]
        captures = self._subset.records(Schema([*columns, *holders]))
        return join_objects(captures, [*(listed_in(captures, column) for column in columns), *custom_lists(captures)])

    def metadata(self) -> pa.Table:
        """Read the single values of each capture, which `where` can test.

        Returns:
            An Arrow table with a row for each capture: the keys; `split` and other columns of single values;
            `<column>_count` for each list of objects; and each value in `metrics`, such as those of randomizers and
            tags, under a name in snake case. A value that a capture lacks is null.

        Raises:
            DataError: a file is damaged, or the metrics have too many names.
        """
        return metadata(self._subset)

    def where(self, sql: str) -> "Dataset":
        """Choose captures by a condition. No pixel is read.

        Args:
            sql: one expression in DuckDB's SQL, as in `"sensor = 'left' AND step < 10"`. It sees the columns of
                `metadata` and of `table`, and no file.

        Returns:
            The captures for which it is true, in their order.

        Raises:
            ArgumentError: the expression is not valid, or is not true or false.
            DataError: a file is damaged.
        """
        return Dataset(where(self._subset, sql))

    def __len__(self) -> int:
        return len(self._subset)

    # An array has `__index__` too, so it comes first.
    @overload
    def __getitem__(self, index: "slice | RowChoice") -> "Dataset": ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, index: SupportsIndex) -> "Row": ...
    def __getitem__(self, index: "SupportsIndex | slice | RowChoice") -> "Row | Dataset":
        """Return one capture; or a dataset of some, for a slice, row numbers or a mask of booleans.

        Row numbers may be in any order, and negative ones count from the end. They and the mask can be a list, or an
        array of NumPy, Arrow, pandas or PyTorch. A null in a mask is false.

        Raises:
            OutOfRangeError: there is no such row, or the mask has another length. It is an IndexError.
            ArgumentTypeError: the index is none of these.
        """
        subset = self._subset
        try:
            if isinstance(index, slice):
                return Dataset(replace(subset, rows=subset.rows[index]))
            if isinstance(index, Sized) and getattr(index, "ndim", None) != 0:
                return Dataset(subset.take(_places(index, len(self))))
            row = int(subset.rows[operator.index(cast(SupportsIndex, index))])
        except OutOfRangeError:
            raise
        except (IndexError, OverflowError):
            raise OutOfRangeError(f"There is no row {index}: the dataset has {len(self)}.") from None
        except (TypeError, ValueError):
            raise ArgumentTypeError(
                f"A dataset takes a row number or a slice, a list of row numbers, or a mask, but got {index!r:.80}. "
                "For a column, use dataset[row][name] or dataset.table()."
            ) from None
        return Row(self.schema, subset.whole.read([row], self.columns), 0)

    def __iter__(self) -> Iterator["Row"]:
        for captures in self._subset.read(self.columns, _ROWS_PER_READ):
            for row in range(len(captures)):
                yield Row(self.schema, captures, row)

    def __repr__(self) -> str:
        return f"Dataset({self._subset.whole.format}, {len(self)} captures: {', '.join(self.schema)})"

    def _repr_html_(self) -> str:
        from gtpipe.perception.display.notebook import dataset_html  # Pillow is slow to import

        some = self[:: max(ceil_div(len(self), _SHOWN_IN_A_NOTEBOOK), 1)]
        return dataset_html(f"{len(self):,} captures ({self._subset.whole.format})", self.schema, some)


def _places(choice: Any, count: int) -> Array:
    """Turn row numbers or a mask into row numbers that exist. Raises TypeError for anything else."""
    if isinstance(choice, pa.Array | pa.ChunkedArray) and choice.type == pa.bool_():
        choice = choice.fill_null(False)
    places = np.asarray(choice)
    # As in NumPy, a tuple would be an index for each axis.
    if isinstance(choice, tuple) or places.ndim != 1 or (places.size and places.dtype.kind not in "biu"):
        raise TypeError
    if places.dtype == bool:
        if len(places) != count:
            raise OutOfRangeError(f"The mask has {len(places):,} values, but the dataset has {count:,} rows.")
        return np.flatnonzero(places)
    if len(outside := places[(places < -count) | (places >= count)]):
        raise OutOfRangeError(f"There is no row {outside[0]}: the dataset has {count}.")
    return places.astype(np.int64)


class Row(Mapping[str, Any]):
    """One capture: a read-only mapping from column name to value. Names match in any letter case.

    An image, a mask or a depth map is a `Tensor`, which is decoded when it is first asked for. Changing it does not
    change the dataset. A list of objects is a list of dicts, and the camera is a dict. A value is None where the
    capture lacks it. Asking for a value raises `UnknownColumnError`, which is a KeyError, if there is no such column,
    and `DataError` if its file is damaged.
    """

    def __init__(self, schema: Schema, captures: Captures, row: int) -> None:
        self._schema, self._captures, self._row = schema, captures, row
        self._values: dict[str, Any] = {}

    @property
    def schema(self) -> Schema:
        """The description of each column, as in `Dataset.schema`."""
        return self._schema

    def has(self, name: str) -> bool:
        """Whether the capture has a value for the column of exactly this name. It decodes nothing."""
        if self._schema[name].is_tensor:
            return self.undecoded(name) is not None
        return bool(self._captures.records[name][self._row].is_valid)

    def undecoded(self, name: str) -> LazyTensor | None:
        """Return a tensor column's value without decoding it."""
        return self._captures.tensors[name][self._row]

    def records(self) -> pa.Table:
        """Return the columns that are not tensors, as an Arrow table of one row."""
        return self._captures.records.slice(self._row, 1)

    def select(self, schema: Schema) -> "Row":
        """Return the capture with only the columns of `schema`."""
        return Row(schema, self._captures, self._row)

    def __getitem__(self, name: str) -> Any:
        column = self._schema.find(name)
        if column.name not in self._values:
            self._values[column.name] = self._read(column)
        return self._values[column.name]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and match_name(name, self._schema) is not None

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

    def _read(self, column: Column) -> Any:
        if not column.is_tensor:
            return python_value(column, self._captures.records[column.name][self._row])
        if (tensor := self.undecoded(column.name)) is None:
            return None
        assert column.element_type is not None
        # In memory of its own, since callers write to it: what is stored may be a read-only mapping, or shared.
        return Tensor.from_numpy(tensor.read(np.empty(tensor.shape, column.element_type.dtype)))


_OneSource: TypeAlias = str | os.PathLike[str] | Dataset
SourceLike: TypeAlias = _OneSource | Sequence[_OneSource]
"""A path, a `Dataset`, or a list of these to merge."""


def find_sources(src: SourceLike, images: PathLike | None = None) -> Sources:
    """Return the sources that `src` stands for. Nothing but names is read until they are opened."""
    given = src if isinstance(src, list | tuple) else [src]
    return Sources.find([each._subset if isinstance(each, Dataset) else each for each in given], images)


def open(
    src: SourceLike,
    *,
    columns: Iterable[str] | None = None,
    split: str | None = None,
    on_error: Literal["stop", "skip"] = "stop",
    tensors: TensorDeclarations = (),
    kinds: Kinds | None = None,
    images: PathLike | None = None,
) -> Dataset:
    """Open a source as a sequence of captures. No pixel is read yet.

    What gtpipe works around, such as a missing image, is issued as a `GtpipeWarning`.

    Args:
        src: a renderer's run, a folder of runs, photos and their labels, a gtpipe dataset or files of tensors, on a
            disk or in a bucket; or a `Dataset`; or a list of any of these, which are merged.
        columns: the columns to show besides the keys, in any letter case. By default, all.
        split: take only the captures of this split, such as "val". By default, or with "all", every capture.
        on_error: "stop" at a file that is found damaged on opening, or "skip" it with a warning.
        tensors: columns to make of tensors that SOLO wrote as base64, as in `["pose=Float:4x4"]`.
        kinds: what columns mean, as in `{"photo": "rgb"}`, so that steps move them.
        images: the folder that the images were moved to, for a Unity run or for COCO or VOC labels.

    Returns:
        The captures, in key order.

    Raises:
        MissingPathError: a path does not exist.
        DataError: a path holds no format that gtpipe reads, or a file is damaged.
        UnknownColumnError: `columns` or `kinds` names a column that the source lacks.
        ArgumentError: there is no such split, or the sources cannot be merged.
        StorageError: the disk or the bucket refused a read.
    """
    subset = find_sources(src, images).open(
        skip_damaged=skips_damage(on_error), tensors=tensors, kinds=kinds, warn=True
    )
    if columns is not None:
        subset = subset.select(columns)
    return Dataset(subset.in_split(split))
