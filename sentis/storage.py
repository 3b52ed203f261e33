"""Where a tensor's values live: untyped 4-byte cells, on the host or on the GPU."""

import functools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

import numpy as np
import numpy.typing as npt

from gtpipe.errors import ArgumentError, ArgumentTypeError, OutOfRangeError
from gtpipe.sentis.enums import DeviceType
from gtpipe.sentis.shape import TensorShape, as_integer

if TYPE_CHECKING:
    from gtpipe.sentis.gpu.storage import ComputeTensorData
    from gtpipe.sentis.tensor import Tensor

HostArray = npt.NDArray[Any]


def as_cells(data: npt.ArrayLike) -> HostArray:
    """Return flat cells with the bits of `data`. Python floats count as float32, and Python ints as int32."""
    array = np.asarray(data)
    if not isinstance(data, np.ndarray) and array.dtype.itemsize == 8 and array.dtype.kind in "fi":
        narrow = array.astype(np.float32 if array.dtype.kind == "f" else np.int32)
        if array.dtype.kind == "f" or np.array_equal(narrow, array):
            array = narrow
    if array.dtype not in (np.float32, np.int32, np.uint32):
        raise ArgumentTypeError(f"Storage holds 4-byte cells: pass float32 or int32, not {array.dtype}.")
    return np.require(array, requirements=["C", "A"]).reshape(-1).view(np.float32)


def check_range(offset: int, count: int, available: int) -> None:
    """Raise unless `count` cells from `offset` lie within `available`."""
    if as_integer(offset, "An offset") < 0 or as_integer(count, "A count") < 0 or offset + count > available:
        raise OutOfRangeError(f"{count} values from offset {offset} do not fit in {available}.")


class Disposable:
    """Something that a `with` block disposes at its end, like C#'s `using`."""

    def dispose(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.dispose()


class TensorData(ABC):
    """Unity's `ITensorData`. Upload and download copy bits, and never convert between float and int."""

    device_type: ClassVar[DeviceType]
    _sizes: tuple[int, ...]
    _memory: Any
    """A contiguous NumPy or CuPy array of any shape and 4-byte type; None once disposed."""
    _borrowed = False
    """Whether the memory came from outside, where it may be read or written at any time."""
    _leases: "dict[int, weakref.ref[Any]]"
    """The bases of the views that were handed out, while they live."""
    _holders: "set[weakref.ref[Tensor]]"
    """The tensors that have this storage, while they live."""
    _mirror: Any = None
    """A copy on the other device, kept for as long as the values cannot have changed."""

    def __init__(
        self,
        shape: Iterable[int],
        array: npt.ArrayLike | bool | None = None,
        offset: int = 0,
        clear_on_init: bool = True,
    ) -> None:
        """Unity has two constructors: `(shape, clear_on_init)`, and `(shape, array, offset)`, which copies."""
        shape = TensorShape(shape)
        if array is None or isinstance(array, bool):
            self._start(self._allocate(shape.length, clear_on_init if array is None else array), tuple(shape))
        else:
            cells = as_cells(array)
            check_range(offset, shape.length, len(cells))
            self._start(self._allocate(shape.length, False), tuple(shape))
            self._write(cells[offset : offset + shape.length])

    def _start(self, memory: Any, sizes: tuple[int, ...]) -> None:
        self._memory, self._sizes, self._leases, self._holders = memory, sizes, {}, set()

    @classmethod
    def _own(cls, array: Any, sizes: tuple[int, ...]) -> Self:
        """Make storage over an array that nothing else refers to."""
        data = cls.__new__(cls)
        data._start(array, sizes)
        return data

    @classmethod
    def _wrap(cls, array: Any) -> Self:
        """Make storage that shares the memory of a contiguous array on this class's device."""
        data = cls._own(array.view(), array.shape)
        data._borrowed = True
        return data

    @staticmethod
    @abstractmethod
    def _allocate(count: int, clear: bool) -> Any: ...

    @staticmethod
    @abstractmethod
    def _alias(cells: Any) -> Any:
        """Return an array over the same memory that is the base of all its own views."""

    @abstractmethod
    def _write(self, cells: HostArray, start: int = 0) -> None: ...

    def download(self, dst_count: int, src_offset: int = 0) -> HostArray:
        """Return a float32 copy of some cells; `.view("int32")` reads them as ints."""
        check_range(src_offset, dst_count, self.max_capacity)
        cells = self._cells()[src_offset : src_offset + dst_count]
        return np.array(cells) if self.device_type is DeviceType.CPU else cast(HostArray, cells.get())

    @abstractmethod
    def is_async_readback_request_done(self) -> bool:
        """Whether a download would not have to wait for kernels."""

    @abstractmethod
    def complete_all_pending_operations(self) -> None:
        """Wait for the kernels that write these cells."""

    def _cells(self) -> Any:
        """Return the memory, flat and as float32, for use at once. To keep it, use `_lease`."""
        if self._memory is None:
            raise ArgumentError("This storage has been disposed.")
        return self._memory.reshape(-1).view(np.float32)

    def _lease(self) -> Any:
        """Return the cells for outside use. The memory is not reused while this array or a view of it lives."""
        lease = self._alias(self._cells())
        self._leases[id(lease)] = weakref.ref(lease, functools.partial(self._leases.pop, id(lease)))
        self._mirror = None
        return lease

    def _is_exposed(self) -> bool:
        """Whether an array outside this storage shares its memory."""
        return self._borrowed or bool(self._leases)

    def _tensors(self) -> "list[Tensor]":
        return [tensor for ref in self._holders.copy() if (tensor := ref()) is not None]

    def _replace(self, memory: Any) -> None:
        self._memory, self._mirror, self._borrowed, self._leases = memory, None, False, {}

    @classmethod
    def _pin(cls, x: "Tensor", clear: bool) -> Self:
        """Make the storage of `x` one of this class. Values always survive."""
        x._require_alive()
        if isinstance(old := x.tensor_on_device, cls):
            return old
        shape = x.shape
        new = cls._own(cls._allocate(shape.length, clear and old is None), tuple(shape))
        if old is not None and old.device_type is cls.device_type:
            new._cells()[:] = x._values().reshape(-1).view(np.float32)
        elif old is not None:
            new._write(as_cells(x.numpy()))
        x.attach_to_device(new)
        return new

    @property
    def shape(self) -> TensorShape:
        """The shape given at construction."""
        return TensorShape(self._sizes)

    @property
    def max_capacity(self) -> int:
        return len(self._cells())

    def reserve(self, count: int) -> None:
        """Make room for `count` cells. Growing gives zeros and loses the old values, as in Unity."""
        if as_integer(count, "A count") > self.max_capacity:
            self._replace(self._allocate(count, True))

    def upload(self, data: npt.ArrayLike, src_count: int, src_offset: int = 0) -> None:
        """Write `data[src_offset : src_offset + src_count]` at cell 0. Host storage grows to fit."""
        cells = as_cells(data)
        check_range(src_offset, src_count, len(cells))
        if self.device_type is DeviceType.CPU:
            self.reserve(src_count)
        check_range(0, src_count, self.max_capacity)
        self._write(cells[src_offset : src_offset + src_count])

    def clone(self) -> Self:
        """Return an independent copy on the same device."""
        return self._own(self._cells().copy(), self._sizes)

    def async_readback_request(self, callback: Callable[[bool], object] | None = None) -> None:
        """With a callback, wait until the values can be downloaded, and call it with True."""
        if callback is not None:
            self.complete_all_pending_operations()
            callback(True)

    def dispose(self) -> None:
        """Let go of the cells. Arrays that were taken from them stay valid."""
        self._replace(None)


class _HostData(TensorData):
    device_type = DeviceType.CPU

    @staticmethod
    def _allocate(count: int, clear: bool) -> HostArray:
        return (np.zeros if clear else np.empty)(count, np.float32)

    @staticmethod
    def _alias(cells: HostArray) -> HostArray:
        return np.frombuffer(cells.data, np.float32)

    def _write(self, cells: HostArray, start: int = 0) -> None:
        if not self._cells().flags.writeable:
            raise ArgumentError("This storage shares a read-only array. Write to a deep_copy() of its tensor.")
        self._mirror = None
        self._cells()[start : start + len(cells)] = cells

    def is_async_readback_request_done(self) -> bool:
        return True

    def complete_all_pending_operations(self) -> None:
        """An op on the CPU returns only when it is complete."""

    def convert_to_compute_tensor_data(self, shape: Iterable[int]) -> "ComputeTensorData":
        """Copy the first `shape.length` cells to the GPU."""
        from gtpipe.sentis.gpu.storage import ComputeTensorData  # which builds on this module

        return ComputeTensorData(shape, self._cells())


class ArrayTensorData(_HostData):
    """Cells in a NumPy array: zeros, or a copy of `array[offset : offset + shape.length]`."""

    @classmethod
    def pin(cls, x: "Tensor", upload_cache: bool = True, *, clear_on_init: bool = True) -> Self:
        """Give `x` this kind of storage. Either flag, 1.0's or 1.2's, matters only if it has none yet."""
        return cls._pin(x, upload_cache and clear_on_init)

    @property
    def array(self) -> HostArray | None:
        """The cells, as float32; None once disposed."""
        return None if self._memory is None else self._lease()

    def upload(self, data: npt.ArrayLike, sr_count: int, src_offset: int = 0) -> None:
        """Write `data[src_offset : src_offset + sr_count]` at cell 0, growing to fit. The spelling is Unity's."""
        super().upload(data, sr_count, src_offset)

    def schedule_async_download(self) -> bool:
        """Return True: host memory can always be read."""
        return True

    def convert_to_burst_tensor_data(self, shape: Iterable[int]) -> "BurstTensorData":
        """Return storage that shares these cells."""
        return BurstTensorData(shape, self._lease())

    def __repr__(self) -> str:
        return f"(CPU array [{'' if self._memory is None else self.max_capacity}])"


class BurstTensorData(_HostData):
    """The CPU backend's storage: zeros, or a window on `data` from `offset`, with no copy."""

    _backing: HostArray | None = None
    _offset = 0

    def __init__(
        self,
        shape: Iterable[int],
        data: "npt.ArrayLike | ArrayTensorData | bool | None" = None,
        offset: int = 0,
        clear_on_init: bool = True,
    ) -> None:
        if data is None or isinstance(data, bool):
            super().__init__(shape, data, offset, clear_on_init)
            return
        if isinstance(data, np.ndarray) and not (data.flags.c_contiguous and data.flags.aligned):
            raise ArgumentError("BurstTensorData shares its array, which must be contiguous. Pass a copy.")
        shape = TensorShape(shape)
        backing = data._lease() if isinstance(data, ArrayTensorData) else as_cells(data)
        check_range(offset, shape.length, len(backing))
        self._start(backing[offset : offset + shape.length], tuple(shape))
        self._backing, self._offset, self._borrowed = backing, offset, True

    @classmethod
    def pin(cls, x: "Tensor", clear_on_init: bool = True) -> Self:
        """Give `x` this kind of storage, adopting host memory with no copy."""
        if not isinstance(old := x.tensor_on_device, ArrayTensorData):
            return cls._pin(x, clear_on_init)
        if len(old._holders) > 1:
            new = cls._wrap(old._lease())
        else:
            new = cls._own(old._cells(), old._sizes)
            new._borrowed, new._leases = old._borrowed, old._leases
        x.attach_to_device(new)
        return new

    @property
    def array(self) -> HostArray:
        """The whole array that the cells lie in, as float32."""
        return self._lease() if self._backing is None else self._backing

    @property
    def offset(self) -> int:
        return self._offset

    @property
    def count(self) -> int:
        return self.max_capacity

    def _replace(self, memory: Any) -> None:
        super()._replace(memory)
        self._backing, self._offset = None, 0

    def dispose(self) -> None:
        """Does nothing, as in Unity: the memory goes with the last reference to it."""

    def __repr__(self) -> str:
        return f"(CPU burst: [{len(self.array)}], offset: {self.offset} uploaded: {self.count})"
