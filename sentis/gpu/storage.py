"""Storage in GPU memory."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from gtpipe.errors import BackendError, OutOfRangeError
from gtpipe.sentis.enums import DataType, DeviceType
from gtpipe.sentis.gpu.runtime import cupy
from gtpipe.sentis.shape import TensorShape, as_integer
from gtpipe.sentis.storage import HostArray, TensorData
from gtpipe.sentis.tensor import Tensor


class _GPUData(TensorData):
    device_type = DeviceType.GPU

    @staticmethod
    def _allocate(count: int, clear: bool) -> Any:
        try:
            return (cupy().zeros if clear else cupy().empty)(count, np.float32)
        except MemoryError:
            raise BackendError(f"The GPU has no memory left for {count:,} values. Dispose some tensors.") from None

    @staticmethod
    def _alias(cells: Any) -> Any:
        return cupy().ndarray(cells.shape, cells.dtype, cells.data)

    def _write(self, cells: HostArray, start: int = 0) -> None:
        self._mirror = None
        self._cells()[start : start + len(cells)].set(cells)
        # The copy may still be reading `cells`, which the caller is free to reuse.
        self.complete_all_pending_operations()

    def is_async_readback_request_done(self) -> bool:
        return bool(cupy().cuda.get_current_stream().done)

    def complete_all_pending_operations(self) -> None:
        cupy().cuda.get_current_stream().synchronize()

    def _describe(self, holder: str) -> str:
        memory = "" if self._memory is None else f"{self._memory.data.ptr:#x}"
        return f"GPU<{type(self).__name__}>:{self.shape} {holder}: {memory}"


class ComputeTensorData(_GPUData):
    """Cells in GPU memory: zeros, or a copy of `array[offset : offset + shape.length]`."""

    @classmethod
    def pin(cls, x: Tensor, clear_on_init: bool = True) -> Self:
        """Move `x` to this kind of storage. The flag matters only if it has none yet."""
        return cls._pin(x, clear_on_init)

    def __repr__(self) -> str:
        return self._describe("buffer")


class TextureTensorData(_GPUData):
    """Cells in GPU memory that cannot grow. They are linear and untyped, so `data_type` and `axis` are only checked."""

    def __init__(self, data_type: DataType | str, shape: Iterable[int], axis: int, clear_on_init: bool = True) -> None:
        shape = TensorShape(shape)
        DataType(data_type)  # only checked
        _check_block_axis(shape, axis)
        super().__init__(shape, clear_on_init=clear_on_init)

    @classmethod
    def pin(cls, x: Tensor, block_axis: int = -1, clear_on_init: bool = True) -> Self:
        """Move `x` to this kind of storage. The flag matters only if it has none yet."""
        _check_block_axis(x.shape, block_axis)
        return cls._pin(x, clear_on_init)

    def reserve(self, count: int) -> None:
        if as_integer(count, "A count") > self.max_capacity:
            raise OutOfRangeError(f"A TextureTensorData cannot grow from {self.max_capacity} to {count} cells.")

    def __repr__(self) -> str:
        return self._describe("texture")


def _check_block_axis(shape: TensorShape, axis: int) -> None:
    if axis != -1:  # which means that no axis is packed, and so suits rank 0 too
        shape.axis(axis)
