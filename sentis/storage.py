"""Where a tensor's values live: untyped 4-byte cells, on the host or on the GPU."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import numpy as np
import numpy.typing as npt

from gtpipe.errors import ArgumentError, ArgumentTypeError, OutOfRangeError
from gtpipe.sentis.enums import DeviceType
from gtpipe.sentis.shape import TensorShape

HostArray = npt.NDArray[Any]


def as_cells(data: npt.ArrayLike) -> HostArray:
    """Flat cells with the bits of `data`. Python floats count as float32, and Python ints as int32."""
    array = np.asarray(data)
    if not isinstance(data, np.ndarray) and array.dtype.kind in "fi":
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int32)
    if array.dtype.itemsize != 4 or array.dtype.kind not in "fiu":
        raise ArgumentTypeError(f"Storage holds 4-byte cells: pass float32 or int32, not {array.dtype}.")
    return array.reshape(-1).view(np.float32)


def check_range(offset: int, count: int, available: int) -> None:
    if offset < 0 or count < 0 or offset + count > available:
        raise OutOfRangeError(f"{count} values from offset {offset} do not fit in {available}.")


class TensorData(ABC):
    """Unity's `ITensorData`. Upload and download copy bits, and never convert between float and int."""

    device_type: ClassVar[DeviceType]
    _cells: Any
    _shape: TensorShape

    @classmethod
    def _wrap(cls, array: Any) -> Self:
        """Storage that shares the memory of a contiguous array on this class's device."""
        data = cls.__new__(cls)
        data._shape = TensorShape(array.shape)
        data._cells = array.reshape(-1).view(np.float32)
        return data

    def _live_cells(self) -> Any:
        if self._cells is None:
            raise ArgumentError("This storage has been disposed.")
        return self._cells

    @property
    def shape(self) -> TensorShape:
        """The shape given at construction."""
        return TensorShape(self._shape)

    @property
    def max_capacity(self) -> int:
        return len(self._live_cells())

    @abstractmethod
    def download(self, dst_count: int, src_offset: int = 0) -> HostArray:
        """A float32 copy of some cells; `.view("int32")` reads them as ints."""

    def dispose(self) -> None:
        """Let go of the cells. Arrays that were taken from them stay valid."""
        self._cells = None


class ArrayTensorData(TensorData):
    """Cells in a NumPy array: zeros, or a copy of `array[offset : offset + shape.length]`."""

    device_type = DeviceType.CPU

    def __init__(
        self,
        shape: Iterable[int],
        array: npt.ArrayLike | bool | None = None,
        offset: int = 0,
        clear_on_init: bool = True,
    ) -> None:
        if isinstance(array, bool):  # Unity's (shape, clearOnInit) overload
            clear_on_init = array
            array = None
        self._shape = TensorShape(shape)
        self._cells = (np.zeros if clear_on_init else np.empty)(self._shape.length, np.float32)
        if array is not None:
            self.upload(array, self._shape.length, offset)

    @property
    def array(self) -> HostArray | None:
        """The cells, as float32; None once disposed."""
        cells: HostArray | None = self._cells
        return cells

    def reserve(self, count: int) -> None:
        """Make room for `count` cells. Growing loses the old values, as in Unity."""
        if count > self.max_capacity:
            self._cells = np.zeros(count, np.float32)

    def upload(self, data: npt.ArrayLike, sr_count: int, src_offset: int = 0) -> None:
        """Write `data[src_offset : src_offset + sr_count]` at cell 0."""
        cells = as_cells(data)
        check_range(src_offset, sr_count, len(cells))
        self.reserve(sr_count)
        self._cells[:sr_count] = cells[src_offset : src_offset + sr_count]

    def download(self, dst_count: int, src_offset: int = 0) -> HostArray:
        check_range(src_offset, dst_count, self.max_capacity)
        return np.array(self._cells[src_offset : src_offset + dst_count])

    def __repr__(self) -> str:
        return f"(CPU array [{'' if self._cells is None else len(self._cells)}])"
