"""What `batches` yields: a `Batch`, whose columns are `BatchTensor`s and `BatchRecords`."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from gtpipe._arguments import coerce
from gtpipe.errors import ArgumentTypeError, OutOfRangeError
from gtpipe.perception.labels.column_choice import ColumnChooser
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array, ElementType
from gtpipe.perception.model.schema import Column, Schema, match_name
from gtpipe.perception.model.tensor import Tensor
from gtpipe.perception.model.values import python_value
from gtpipe.pipelines.loader.cameras import camera_matrices
from gtpipe.pipelines.loader.loading import require
from gtpipe.pipelines.loader.sample_shape import nested
from gtpipe.sentis.device import DeviceArray

_SHOWN_IN_A_NOTEBOOK = 8


class BatchTensor:
    """A tensor column of a batch, on the backend's device. Its first axis counts the samples.

    `torch.from_dlpack`, and any other library that reads DLPack, takes it with no copy. It can be indexed like an
    array, and `numpy.asarray` takes it.
    """

    def __init__(self, array: DeviceArray, on_stream: Callable[[int | None], None] = lambda stream: None) -> None:
        self._array, self._on_stream = array, on_stream

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return tuple(self._array.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy type of its elements."""
        dtype: np.dtype[Any] = self._array.dtype
        return dtype

    @property
    def element_type(self) -> ElementType:
        """Perception's name for that type."""
        return ElementType.from_dtype(self.dtype)

    @property
    def device(self) -> Literal["cpu", "gpu"]:
        """Where its values are."""
        return "cpu" if isinstance(self._array, np.ndarray) else "gpu"

    def numpy(self) -> Array:
        """Return the values as a NumPy array, which is shared on the CPU and downloaded from the GPU."""
        return np.asarray(self._array if self.device == "cpu" else self._array.get())

    def reshape(self, shape: Sequence[int]) -> "BatchTensor":
        """Return the same values in another shape.

        Args:
            shape: The length of each axis. One may be -1.

        Returns:
            A tensor over the same memory, as far as NumPy's `reshape` would give one.
        """
        return BatchTensor(self._array.reshape(shape), self._on_stream)

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, index: Any) -> "BatchTensor":
        part = self._array[index]
        return BatchTensor(np.asarray(part) if self.device == "cpu" else part, self._on_stream)

    def __iter__(self) -> Iterator["BatchTensor"]:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        self._on_stream(options.get("stream"))
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def __reduce__(self) -> tuple[Any, ...]:
        # A DataLoader's worker pickles what it yields.
        return BatchTensor, (self.numpy(),)

    def __repr__(self) -> str:
        return f"BatchTensor({self.element_type} {self.shape}, {self.device})"


class BatchRecords(Sequence[Any]):
    """A batch's column of boxes or other records. Item `i` is what `dataset[row][name]` gives for that capture.

    With `clip` or `views`, it is indexed by sample, by frame and by view, as in `batch["boxes2d"][n][t][v]`.
    """

    def __init__(self, column: Column, array: pa.Array) -> None:
        self._column, self._array = column, array

    def to_arrow(self) -> pa.Array:
        """Return the values of all captures as one flat Arrow array, with no Python object for each record."""
        return self._array

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return BatchRecords(self._column, self._array[index])
        if isinstance(index, str):
            raise ArgumentTypeError(f"Pick a capture first, as in batch['{self._column.name}'][0].")
        if not -len(self) <= index < len(self):
            raise OutOfRangeError(f"There is no capture {index}: the batch has {len(self)}.")
        return python_value(self._column, self._array[index])

    def __eq__(self, other: object) -> bool:
        return list(self) == list(other) if isinstance(other, BatchRecords | list) else NotImplemented

    def __repr__(self) -> str:
        return f"BatchRecords({self._column.name}, {len(self)} captures)"


class _SampleRecords(BatchRecords):
    """The records of samples that have these further `axes`."""

    def __init__(self, column: Column, array: pa.Array, axes: tuple[int, ...]) -> None:
        super().__init__(column, array)
        self._axes, self._each = axes, math.prod(axes)

    def __len__(self) -> int:
        return len(self._array) // self._each

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            rows = np.arange(len(self._array)).reshape(-1, self._each)[index]
            return _SampleRecords(self._column, self._array.take(rows.ravel()), self._axes)
        if isinstance(index, str | tuple):
            raise ArgumentTypeError(f"Pick a capture first, as in batch['{self._column.name}'][0][0].")
        if not -len(self) <= index < len(self):
            raise OutOfRangeError(f"There is no item {index}: that axis of the batch has {len(self)}.")
        part, inner = self._array.slice(index % len(self) * self._each, self._each), self._axes[1:]
        return _SampleRecords(self._column, part, inner) if inner else BatchRecords(self._column, part)

    def __repr__(self) -> str:
        return f"BatchRecords({self._column.name}, {' x '.join(map(str, (len(self), *self._axes)))} captures)"


class BatchRows:
    """What a batch has besides its tensors.

    It is no dataclass or tuple, so that libraries which walk through a batch to convert its tensors pass over it.
    """

    def __init__(
        self, schema: Schema, records: pa.Table, present: Mapping[str, Array], allows_zeros: bool, axes: tuple[int, ...]
    ) -> None:
        self.schema, self.records, self.present, self.allows_zeros = schema, records, present, allows_zeros
        self.axes = axes
        """The lengths of a sample's axes for time and views. A batch keeps its captures flat, and adds these last."""

    def by_sample(self, values: Any) -> Any:
        """Divide the first axis of an array or a tensor, which counts the captures, into those of the samples."""
        return values.reshape((len(values) // math.prod(self.axes), *self.axes, *values.shape[1:]))


@dataclass(eq=False, repr=False)
class Batch(Mapping[str, Any]):
    """Some captures, as a read-only mapping from column name to values. Names match in any letter case.

    A tensor column is a `BatchTensor`, a key such as `sequence` is a list, and any other column is a `BatchRecords`.
    Reading a tensor column that some capture lacks raises `DataError`, unless `missing="zeros"` was given.
    With `clip` or `views`, every column has the axes (N, T, V), of which T and V are there only if asked for.
    In a notebook, it shows its first captures with their labels.
    """

    _tensors: dict[str, Any]
    """It lacks a column that no capture has, if nothing says what shape its zeros would have."""
    _rows: BatchRows

    @property
    def size(self) -> int:
        """The number of samples, which are single captures unless `clip` or `views` was given."""
        return int(self._rows.records.num_rows) // math.prod(self._rows.axes)

    def present(self, name: str) -> Array:
        """Tell which captures have a value in a column.

        Args:
            name: The column's name.

        Returns:
            A boolean for each capture.

        Raises:
            UnknownColumnError: The batch has no such column.
        """
        column = self._rows.schema.find(name)
        flags = self._rows.present[column.name] if column.is_tensor else self._rows.records[column.name].is_valid()
        return np.asarray(self._rows.by_sample(np.asarray(flags)))

    def cameras(self, pick: str | None = None) -> dict[str, Any]:
        """Give each capture's camera as matrices, after the steps and in OpenCV's axes: x right, y down, z forward.

        The world is that of the step `axes` with `to = "opencv"`. A pixel's centre is at +0.5, as for boxes.

        Args:
            pick: The camera's column, where a row has several.

        Returns:
            float32 arrays: `K`, (N, 3, 3); `camera_to_world` and `world_to_camera`, (N, 4, 4) in metres, which
            hold NaN where the pose is unknown; and OpenCV's `distortion` coefficients, (N, 8), padded with zeros. They
            are those of its fisheye model where the boolean `is_fisheye` says so.

        Raises:
            UsageError: The batch has no camera, or it is unclear which to use.
            DataError: A camera is missing, orthographic or without intrinsics. With `missing="zeros"`, its `K` is 0.
        """
        rows = self._rows
        chooser = ColumnChooser(rows.schema, [] if pick is None else [coerce("pick", pick, str)], "batch.cameras()")
        if (column := chooser.one(kinds.CAMERA)) is None:
            raise chooser.lack("the camera")
        chooser.check_picks_are_used()
        matrices = camera_matrices(rows.records, column, rows.allows_zeros)
        return {name: rows.by_sample(each) for name, each in matrices.items()}

    def __getitem__(self, name: str) -> Any:
        column = self._rows.schema.find(name)
        if column.is_tensor:
            if not self._rows.allows_zeros:
                require(self._rows.records, column.name, self._rows.present[column.name])
            tensor = self._tensors.get(column.name)
            return self._rows.by_sample(tensor) if self._rows.axes and tensor is not None else tensor
        array, axes = self._rows.records[column.name].combine_chunks(), self._rows.axes
        if column.kind in kinds.KEYS:
            return nested(array.to_pylist(), axes)
        return _SampleRecords(column, array, axes) if axes else BatchRecords(column, array)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and match_name(name, self._rows.schema) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows.schema)

    def __len__(self) -> int:
        return len(self._rows.schema)

    def __repr__(self) -> str:
        return f"Batch({' x '.join(map(str, (self.size, *self._rows.axes)))} captures: {', '.join(self._rows.schema)})"

    def _repr_html_(self) -> str:
        from gtpipe.perception.display.notebook import dataset_html  # Pillow is slow to import

        shapes = {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}
        schema = Schema(replace(each, shape=shapes.get(name, each.shape)) for name, each in self._rows.schema.items())
        count = len(self._rows.records)
        shown = range(min(count, _SHOWN_IN_A_NOTEBOOK))
        title = f"A batch of {count:,}" + (f": the first {len(shown)}" if len(shown) < count else "")
        return dataset_html(title, schema, map(self._capture, shown))

    def _capture(self, row: int) -> dict[str, Any]:
        """One capture's records and the tensors that lie over its frame, on the host. Any other value is None."""
        values: dict[str, Any] = dict.fromkeys(self._rows.schema)
        for name, column in self._rows.schema.items():
            if not column.is_tensor:
                values[name] = python_value(column, self._rows.records[name][row])
            elif column.dims and self._rows.present[name][row]:
                values[name] = Tensor.from_numpy(self._on_host(name, row))
        return values

    def _on_host(self, name: str, row: int) -> Array:
        return np.asarray(self._tensors[name][row])
