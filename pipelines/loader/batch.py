"""What `batches` yields: a `Batch`, whose columns are `BatchTensor`s and `BatchRecords`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from gtpipe.errors import ArgumentTypeError, OutOfRangeError
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array, ElementType
from gtpipe.perception.model.schema import Column, Schema, match_name
from gtpipe.perception.model.values import python_value
from gtpipe.pipelines.loader.loading import require
from gtpipe.sentis.device import DeviceArray


class BatchTensor:
    """A tensor column of a batch, on the backend's device. Its first axis counts the captures.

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
    """A batch's column of boxes or other records. Item `i` is what `dataset[row][name]` gives for that capture."""

    def __init__(self, column: Column, array: pa.Array) -> None:
        self._column, self._array = column, array

    def to_arrow(self) -> pa.Array:
        """Return the values of all captures as one Arrow array, with no Python object for each record."""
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


@dataclass(eq=False, repr=False)
class Batch(Mapping[str, Any]):
    """Some captures, as a read-only mapping from column name to values. Names match in any letter case.

    A tensor column is a `BatchTensor`, a key such as `sequence` is a list, and any other column is a `BatchRecords`.
    Reading a tensor column that some capture lacks raises `DataError`, unless `missing="zeros"` was given.
    """

    _schema: Schema
    _records: pa.Table
    _tensors: Mapping[str, Any]
    """It lacks a column that no capture has, if nothing says what shape its zeros would have."""
    _present: Mapping[str, Array]
    _allows_zeros: bool

    @property
    def size(self) -> int:
        """The number of captures."""
        return int(self._records.num_rows)

    def present(self, name: str) -> Array:
        """Tell which captures have a value in a column.

        Args:
            name: The column's name.

        Returns:
            A boolean for each capture.

        Raises:
            UnknownColumnError: The batch has no such column.
        """
        column = self._schema.find(name)
        return self._present[column.name] if column.is_tensor else np.asarray(self._records[column.name].is_valid())

    def __getitem__(self, name: str) -> Any:
        column = self._schema.find(name)
        if column.is_tensor:
            if not self._allows_zeros:
                require(self._records, column.name, self._present[column.name])
            return self._tensors.get(column.name)
        array = self._records[column.name].combine_chunks()
        return array.to_pylist() if column.kind in kinds.KEYS else BatchRecords(column, array)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and match_name(name, self._schema) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._schema)

    def __len__(self) -> int:
        return len(self._schema)

    def __repr__(self) -> str:
        return f"Batch({self.size} captures: {', '.join(self._schema)})"
