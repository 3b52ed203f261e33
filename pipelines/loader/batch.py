"""What `batches` yields."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from gtpipe.errors import ArgumentTypeError, OutOfRangeError
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array, ElementType
from gtpipe.perception.model.schema import Column, Schema
from gtpipe.perception.model.values import python_value
from gtpipe.pipelines.loader.missing import require
from gtpipe.sentis.device import DeviceArray


class BatchTensor:
    """A tensor column of a batch, on the backend's device. `torch.from_dlpack` takes it with no copy."""

    def __init__(self, array: DeviceArray, on_stream: Callable[[int | None], None] = lambda stream: None) -> None:
        self._array, self._on_stream = array, on_stream

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._array.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self._array.dtype
        return dtype

    @property
    def element_type(self) -> ElementType:
        return ElementType.from_dtype(self.dtype)

    @property
    def device(self) -> str:
        """ "cpu" or "gpu"."""
        return "cpu" if isinstance(self._array, np.ndarray) else "gpu"

    def numpy(self) -> Array:
        """The values: shared on the CPU, downloaded from the GPU."""
        values: Array = self._array if self.device == "cpu" else self._array.get()
        return values

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, index: Any) -> "BatchTensor":
        return BatchTensor(
            np.asarray(self._array[index]) if self.device == "cpu" else self._array[index], self._on_stream
        )

    def __iter__(self) -> Iterator["BatchTensor"]:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        self._on_stream(options.get("stream"))
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def __repr__(self) -> str:
        return f"BatchTensor({self.element_type} {self.shape}, {self.device})"


class BatchRecords(Sequence[Any]):
    """A column of records of a batch. Item `i` is what `dataset[row][name]` gives for that capture."""

    def __init__(self, column: Column, array: pa.Array) -> None:
        self._column, self._array = column, array

    def to_arrow(self) -> pa.Array:
        """All captures at once, with no Python object for each record."""
        return self._array

    def __len__(self) -> int:
        return len(self._array)

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> "BatchRecords": ...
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


class Batch(Mapping[str, Any]):
    """Columns by name: tensors as BatchTensor, keys as lists, and the rest as BatchRecords.

    Reading a tensor column that some capture lacks raises DataError, unless zeros were asked for.
    """

    def __init__(
        self,
        schema: Schema,
        records: pa.Table,
        tensors: Mapping[str, BatchTensor | None],
        present: Mapping[str, Array],
        allows_zeros: bool,
    ) -> None:
        self._schema, self._records, self._tensors, self._present = schema, records, tensors, present
        self._allows_zeros = allows_zeros

    @property
    def size(self) -> int:
        """The number of captures."""
        return int(self._records.num_rows)

    def present(self, name: str) -> Array:
        """For each capture, whether it has a value in that column."""
        return self._present[name] if self._schema[name].is_tensor else np.asarray(self._records[name].is_valid())

    def __getitem__(self, name: str) -> Any:
        column = self._schema[name]
        if column.is_tensor:
            if not self._allows_zeros:
                require(self._records, name, self._present[name])
            return self._tensors[name]
        array = self._records[name].combine_chunks()
        return array.to_pylist() if column.kind in kinds.KEYS else BatchRecords(column, array)

    def __contains__(self, name: object) -> bool:
        return name in self._schema

    def __iter__(self) -> Iterator[str]:
        return iter(self._schema)

    def __len__(self) -> int:
        return len(self._schema)

    def __repr__(self) -> str:
        return f"Batch({self.size} captures: {', '.join(self._schema)})"

    def _row_of(self, name: str, row: int) -> Array | None:
        """One capture's tensor on the host, or None for a null."""
        tensor = self._tensors[name]
        return tensor[row].numpy() if tensor is not None and self._present[name][row] else None
