"""Sentis's tensors: a shape and a data type over some storage."""

import math
import numbers
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import numpy.typing as npt

from gtpipe import _dlpack
from gtpipe.errors import ArgumentError, ArgumentTypeError
from gtpipe.sentis.enums import DataType, DeviceType
from gtpipe.sentis.shape import TensorShape
from gtpipe.sentis.storage import ArrayTensorData, Disposable, HostArray, TensorData, as_cells, check_range

if TYPE_CHECKING:
    from gtpipe.sentis.allocator import TensorCachingAllocator

# DLPack's codes for CUDA memory and for CUDA managed memory.
_DLPACK_GPU = (2, 13)


class Tensor(Disposable):
    """The base of TensorFloat and TensorInt.

    `TensorFloat(shape, src_data, data_start_index=0)` copies values, and `TensorFloat(value)` has rank 0. As in
    Unity, `src_data` may be longer than the tensor.
    """

    data_type: ClassVar[DataType]
    _dtype: ClassVar[np.dtype[Any]]
    _sizes: tuple[int, ...]
    _data: TensorData | None = None
    _allocator: "TensorCachingAllocator | None" = None
    _disposed = False

    def __init__(
        self, shape: Iterable[int] | float, src_data: npt.ArrayLike | None = None, data_start_index: int = 0
    ) -> None:
        if src_data is None and isinstance(shape, numbers.Real):
            shape, src_data = (), [shape]
        if src_data is None or not isinstance(shape, Iterable):
            raise ArgumentTypeError(f"{type(self).__name__} takes a shape and its values, or one number.")
        self._sizes = tuple(TensorShape(shape))
        self._hold(ArrayTensorData(self._sizes, self._converted(_as_array(src_data)), data_start_index))

    @classmethod
    def _require_data_type(cls) -> None:
        if cls is Tensor:
            raise ArgumentTypeError("Tensor has no data type. Use TensorFloat or TensorInt.")

    @classmethod
    def _converted(cls, given: Any) -> Any:
        """Convert a NumPy or CuPy array to a contiguous one of this type, without a copy if it is one already."""
        cls._require_data_type()
        if given.dtype.kind not in "buif":
            raise ArgumentTypeError(f"{cls.__name__} holds numbers, not {given.dtype}.")
        TensorShape(given.shape)  # checks the rank
        with np.errstate(invalid="ignore", over="ignore"):
            array = given.astype(cls._dtype, order="C", copy=False)
        if cls.data_type is DataType.INT and array.dtype != given.dtype and not (array == given).all():
            raise ArgumentError(f"Some of these {given.dtype} values are not int32 values. Convert them first.")
        return array

    @classmethod
    def _over(cls, data: TensorData | None, sizes: tuple[int, ...]) -> Self:
        """Make a tensor over existing storage, without any check."""
        tensor = cls.__new__(cls)
        tensor._sizes = sizes
        tensor._hold(data)
        return tensor

    @classmethod
    def _from_array(cls, given: Any, storage: type[TensorData]) -> Self:
        values = cls._converted(given)
        return cls._over(storage._wrap(values) if values is given else storage._own(values, values.shape), values.shape)

    @classmethod
    def from_numpy(cls, array: npt.ArrayLike) -> Self:
        """Make a tensor of the array's values. It shares a contiguous array of its own type, and copies others."""
        return cls._from_array(_as_array(array), ArrayTensorData)

    @classmethod
    def from_dlpack(cls, array: Any) -> Self:
        """Like `from_numpy`, for a NumPy, CuPy or PyTorch array. The tensor is on the array's device."""
        from gtpipe.sentis.gpu import runtime, storage  # which build on this module

        if not hasattr(array, "__dlpack__"):
            raise ArgumentTypeError(f"from_dlpack takes an array that supports DLPack, not {type(array).__name__}.")
        on_gpu = array.__dlpack_device__()[0] in _DLPACK_GPU
        import_array = runtime.cupy().from_dlpack if on_gpu else np.from_dlpack
        try:
            given = import_array(array)
        except (BufferError, RuntimeError) as error:
            raise ArgumentError(f"This {type(array).__name__} cannot be shared by DLPack: {error}") from None
        return cls._from_array(given, storage.ComputeTensorData) if on_gpu else cls.from_numpy(given)

    @classmethod
    def zeros(cls, shape: Iterable[int]) -> Self:
        cls._require_data_type()
        sizes = tuple(TensorShape(shape))
        return cls._over(ArrayTensorData._own(np.zeros(sizes, cls._dtype), sizes), sizes)

    @property
    def shape(self) -> TensorShape:
        return TensorShape(self._sizes)

    @property
    def tensor_on_device(self) -> TensorData | None:
        """The storage, if there is any."""
        return self._data

    @property
    def allocator(self) -> "TensorCachingAllocator | None":
        """The allocator that owns this tensor; None if the user does."""
        return self._allocator

    def numpy(self) -> HostArray:
        """Return the values: shared on the CPU, downloaded from the GPU. The array outlives the tensor."""
        array: HostArray = self._array() if self._on_host() else self._values().reshape(self._sizes).get()
        return array

    def __bool__(self) -> bool:
        if math.prod(self._sizes) != 1:
            raise ArgumentError(f"A tensor of {self._sizes} has no one truth value. Reduce it, or use ops.where.")
        return bool(self.numpy())

    def to_read_only_array(self) -> HostArray:
        """Return a flat copy of the values."""
        return self._storage().download(math.prod(self._sizes)).view(self._dtype)

    def make_readable(self) -> None:
        """Wait for the values, and move them to the host."""
        if self._data is None or not self._on_host():
            ArrayTensorData.pin(self)

    def async_readback_request(self, callback: Callable[[bool], object] | None = None) -> None:
        """With a callback, wait until the values can be downloaded, and call it with True."""
        self._storage().async_readback_request(callback)

    def is_async_readback_request_done(self) -> bool:
        """Whether a download would not have to wait for kernels."""
        return self._storage().is_async_readback_request_done()

    def complete_all_pending_operations(self) -> None:
        """Wait for the kernels that compute the values."""
        self._storage().complete_all_pending_operations()

    def shallow_copy(self) -> Self:
        """Return a tensor with the same storage and the same owner."""
        return self.shallow_reshape(self._sizes)

    def shallow_reshape(self, new_shape: Iterable[int]) -> Self:
        """Return a shallow copy with another shape of the same length."""
        self._require_alive()
        if (shape := TensorShape(new_shape)).length != self.shape.length:
            raise ArgumentError(f"The new shape must have as many elements as {self!r}, but {shape} came.")
        copy = self._over(self._data, tuple(shape))
        if self._allocator is not None:
            self._allocator._adopt(copy)
        return copy

    def deep_copy(self) -> Self:
        """Return an independent copy on the same device, which the caller owns."""
        return self._over(self._storage()._own(self._values().copy(), self._sizes), self._sizes)

    def attach_to_device(self, source: TensorData) -> None:
        """Take `source` as the storage, with the values that it has. The old storage is disposed."""
        self._require_room(source)
        self._swap(source)

    def upload_to_device(self, destination: TensorData) -> None:
        """Copy the values into `destination`, and take it as the storage. The old storage is disposed."""
        self._require_room(destination)
        if self._data is not None and destination is not self._data:
            destination.upload(self.numpy(), self.shape.length)
        self._swap(destination)

    def detach_from_device(self, dispose_device_data: bool = True) -> TensorData | None:
        """Drop the storage. It is either disposed or returned."""
        old = self._hold(None)
        if old is not None and dispose_device_data and not old._holders:
            old.dispose()
        return None if dispose_device_data else old

    def take_ownership(self) -> None:
        """Leave the allocator, and so outlive the Ops that made this tensor."""
        self._require_alive()
        if self._allocator is not None:
            self._allocator.waive_ownership(self)

    def dispose(self) -> None:
        """Hand the storage back to the allocator, or free it. Arrays that were taken from it stay valid."""
        if self._allocator is not None:
            self._allocator.release(self, True)
        else:
            self.detach_from_device()
            self._disposed = True

    def _hold(self, data: TensorData | None) -> TensorData | None:
        """Take `data` as the storage, and return the old one."""
        old, self._data = self._data, data
        if old is not None:
            old._holders.discard(weakref.ref(self))
        if data is not None:
            data._holders.add(weakref.ref(self, data._holders.discard))
        return old

    def _swap(self, new: TensorData) -> None:
        """Take `new` as the storage, and dispose the old one."""
        if self._allocator is not None:
            self._allocator.move_to_device(self, new, self._data, True)
        elif new is not self._data:
            self.detach_from_device()
            self._hold(new)

    def _require_alive(self) -> None:
        if self._disposed:
            raise ArgumentError(
                f"{self!r} has been disposed. To use a result after its Ops, call take_ownership() on it."
            )

    def _require_room(self, data: TensorData) -> None:
        self._require_alive()
        if not isinstance(data, TensorData):
            raise ArgumentTypeError(f"A tensor's storage is a TensorData, not {type(data).__name__}.")
        if data.max_capacity < self.shape.length:
            raise ArgumentError(f"{self!r} needs {self.shape.length} cells, but the storage has {data.max_capacity}.")

    def _storage(self) -> TensorData:
        if self._data is None:
            self._require_alive()
            raise ArgumentError(f"{self!r} has no storage yet. Pin it first, as with ArrayTensorData.pin(tensor).")
        return self._data

    def _on_host(self) -> bool:
        return self._storage().device_type is DeviceType.CPU

    def _typed(self, cells: Any) -> Any:
        """View the start of some cells as this tensor's flat values."""
        length = math.prod(self._sizes)
        check_range(0, length, len(cells))
        return cells[:length].view(self._dtype)

    def _values(self) -> Any:
        """Return the values as a flat NumPy or CuPy array, for use at once."""
        return self._typed(self._storage()._cells())

    def _array(self) -> Any:
        """Return the values as a NumPy or CuPy array over the storage, which may be kept."""
        return self._typed(self._storage()._lease()).reshape(self._sizes)

    def _position(self, index: int | tuple[int, ...]) -> int:
        if not self._on_host():
            raise ArgumentError(f"{self!r} is on the GPU. Call make_readable() before indexing it.")
        if isinstance(index, tuple):
            return self.shape.ravel_index(index)
        return TensorShape(self.shape.length).ravel_index(index)

    def __getitem__(self, index: int | tuple[int, ...]) -> Any:
        """Return one value. A single index counts through all elements in row-major order."""
        return self._values()[self._position(index)].item()

    def __setitem__(self, index: int | tuple[int, ...], value: float) -> None:
        position = self._position(index)
        if not isinstance(value, numbers.Real):
            raise ArgumentTypeError(f"An element is one number, not {value!r:.80}.")
        self._storage()._write(as_cells(self._converted(_as_array(value))), position)

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return _dlpack.export(self._array(), **options)

    def __dlpack_device__(self) -> Any:
        return self._values().__dlpack_device__()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled tensor comes back on the host, owned by the user."""
        return type(self), (self._sizes, self.numpy())

    def __copy__(self) -> Self:
        return self.shallow_copy()

    def __deepcopy__(self, memo: object) -> Self:
        return self.deep_copy()

    def __repr__(self) -> str:
        return f"{type(self).__name__}{self.shape}"


def _as_array(data: npt.ArrayLike) -> HostArray:
    try:
        return np.require(np.asarray(data), requirements="A")
    except ValueError as error:
        raise ArgumentError(f"These values do not make an array: {error}") from None


class TensorFloat(Tensor):
    """A tensor of float32."""

    data_type = DataType.FLOAT
    _dtype = data_type.dtype


class TensorInt(Tensor):
    """A tensor of int32. Booleans are 0 and 1."""

    data_type = DataType.INT
    _dtype = data_type.dtype


TENSOR_CLASSES: dict[DataType, type[Tensor]] = {DataType.FLOAT: TensorFloat, DataType.INT: TensorInt}
