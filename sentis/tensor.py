"""Sentis's tensors: a shape and a data type over some storage."""

import numbers
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import numpy as np
import numpy.typing as npt

from gtpipe.errors import ArgumentError, ArgumentTypeError
from gtpipe.sentis.enums import DataType, DeviceType
from gtpipe.sentis.shape import TensorShape
from gtpipe.sentis.storage import ArrayTensorData, HostArray, TensorData, check_range


class Tensor:
    """The base of TensorFloat and TensorInt.

    `TensorFloat(shape, src_data, data_start_index=0)` copies values, and `TensorFloat(value)` has rank 0.
    """

    data_type: ClassVar[DataType]
    _sizes: tuple[int, ...]
    _data: TensorData | None
    _owned_by_ops = False

    def __init__(
        self, shape: Iterable[int] | float, src_data: npt.ArrayLike | None = None, data_start_index: int = 0
    ) -> None:
        if src_data is None and isinstance(shape, numbers.Real):
            shape, src_data = (), [shape]
        if src_data is None or not isinstance(shape, Iterable):
            raise ArgumentTypeError(f"{type(self).__name__} takes a shape and its values, or one number.")
        self._sizes = tuple(TensorShape(shape))
        values = self._converted(src_data).reshape(-1)
        self._data = ArrayTensorData(self._sizes, values, data_start_index)

    @classmethod
    def _converted(cls, data: npt.ArrayLike) -> HostArray:
        given = np.asarray(data)
        if given.dtype.kind not in "buif":
            raise ArgumentTypeError(f"{cls.__name__} holds numbers, not {given.dtype}.")
        with np.errstate(invalid="ignore", over="ignore"):
            array = np.asarray(given, cls.data_type.dtype, order="C")
        if cls.data_type is DataType.INT and array.dtype != given.dtype and not np.array_equal(array, given):
            raise ArgumentError(f"Some of these {given.dtype} values are not int32 values. Convert them first.")
        return array

    @classmethod
    def _over(cls, data: TensorData, sizes: tuple[int, ...]) -> Self:
        tensor = cls.__new__(cls)
        tensor._sizes, tensor._data = sizes, data
        return tensor

    @classmethod
    def from_numpy(cls, array: npt.ArrayLike) -> Self:
        """A tensor with the array's values. It shares a contiguous array of its own type, and copies others."""
        values = cls._converted(array)
        return cls._over(ArrayTensorData._wrap(values), values.shape)

    @classmethod
    def zeros(cls, shape: Iterable[int]) -> Self:
        data = ArrayTensorData(shape)
        return cls._over(data, tuple(data.shape))

    @property
    def shape(self) -> TensorShape:
        return TensorShape(self._sizes)

    @property
    def tensor_on_device(self) -> TensorData | None:
        """The storage; None once disposed."""
        return self._data

    def _storage(self) -> TensorData:
        if self._data is None:
            raise ArgumentError(
                f"{self!r} has been disposed. To use a result after its Ops, call take_ownership() on it."
            )
        return self._data

    def _array(self) -> Any:
        """The values as a NumPy or CuPy array over the storage."""
        cells, length = self._storage()._live_cells(), self.shape.length
        check_range(0, length, len(cells))
        return cells[:length].view(self.data_type.dtype).reshape(self._sizes)

    def numpy(self) -> HostArray:
        """The values: shared on the CPU, downloaded from the GPU. The array outlives the tensor."""
        array: HostArray = self._array() if self._on_host() else self._array().get()
        return array

    def to_read_only_array(self) -> HostArray:
        """A flat copy of the values."""
        return self.numpy().flatten()

    def make_readable(self) -> None:
        """Move the values to the host."""
        if not self._on_host():
            self._data = ArrayTensorData._wrap(self.numpy())

    def take_ownership(self) -> None:
        """Keep this result when the Ops that made it is disposed."""
        self._owned_by_ops = False

    def dispose(self) -> None:
        self._data = None

    def _on_host(self) -> bool:
        return self._storage().device_type is DeviceType.CPU

    def _locate(self, index: int | tuple[int, ...]) -> tuple[HostArray, int]:
        if not self._on_host():
            raise ArgumentError(f"{self!r} is on the GPU. Call make_readable() before indexing it.")
        flat = self._array().reshape(-1)
        if isinstance(index, tuple):
            return flat, self.shape.ravel_index(*index)
        return flat, TensorShape(len(flat)).ravel_index(index)

    def __getitem__(self, index: int | tuple[int, ...]) -> Any:
        """One value. A single index counts through all elements in row-major order."""
        flat, position = self._locate(index)
        return flat[position].item()

    def __setitem__(self, index: int | tuple[int, ...], value: float) -> None:
        flat, position = self._locate(index)
        flat[position] = self._converted(value)

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._array().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._array().__dlpack_device__()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.dispose()

    def __repr__(self) -> str:
        return f"{type(self).__name__}{self.shape}"


class TensorFloat(Tensor):
    """A tensor of float32."""

    data_type = DataType.FLOAT


class TensorInt(Tensor):
    """A tensor of int32. Truth values are 0 and 1."""

    data_type = DataType.INT


TENSOR_CLASSES: dict[DataType, type[Tensor]] = {DataType.FLOAT: TensorFloat, DataType.INT: TensorInt}
