"""Barracuda's tensor: a Sentis TensorFloat whose axes have names."""

import numbers
from collections.abc import Iterable
from typing import Any, Self

import numpy.typing as npt

from gtpipe import _dlpack
from gtpipe.errors import ArgumentError, ArgumentTypeError
from gtpipe.sentis import shape as sentis
from gtpipe.sentis.allocator import TensorCachingAllocator
from gtpipe.sentis.barracuda.shape import TensorShape
from gtpipe.sentis.storage import Disposable, HostArray, TensorData
from gtpipe.sentis.tensor import TensorFloat


def _of_shape(name: str) -> property:
    return property(lambda tensor: getattr(tensor.shape, name))


class Tensor(Disposable):
    """float32 values in NHWC order: zeros, or a copy of `src_data`.

    `Tensor(shape, src_data=None)`, `Tensor(n, h, w, c, src_data=None)` or `Tensor(n, c, src_data=None)`.
    """

    _values: TensorFloat
    """In the shortest form of the shape, so that a matrix reaches BLAS as it is."""

    batch, height, width, channels = map(_of_shape, ("batch", "height", "width", "channels"))
    flat_height, flat_width, length, dimensions = map(_of_shape, ("flat_height", "flat_width", "length", "dimensions"))
    kernel_height, kernel_width = map(_of_shape, ("kernel_height", "kernel_width"))
    kernel_depth, kernel_count = map(_of_shape, ("kernel_depth", "kernel_count"))

    def __init__(self, *dims: Any, src_data: npt.ArrayLike | None = None) -> None:
        if len(dims) > 1 and not isinstance(dims[-1], numbers.Number):
            if src_data is not None:
                raise ArgumentTypeError("Tensor got its values twice.")
            dims, src_data = dims[:-1], dims[-1]
        sizes = TensorShape(*dims)._shortest()
        self._values = TensorFloat.zeros(sizes) if src_data is None else TensorFloat(sizes, src_data)

    @classmethod
    def _adopting(cls, values: TensorFloat) -> Self:
        """Wrap a Sentis tensor, whose shape becomes the shortest form."""
        if 0 in values._sizes:
            raise ArgumentError(f"A Barracuda tensor cannot be empty, but the shape {values.shape} came.")
        tensor = cls.__new__(cls)
        values._sizes = TensorShape(values._sizes)._shortest()
        tensor._values = values
        return tensor

    @classmethod
    def from_numpy(cls, array: npt.ArrayLike) -> Self:
        """Make a tensor of an (n, h, w, c), (n, c), (c,) or 8-axis array. A contiguous float32 one is shared."""
        values = TensorFloat.from_numpy(array)
        return cls._adopting(values.shallow_reshape([1, *values.shape]) if values.shape.rank == 1 else values)

    @property
    def shape(self) -> TensorShape:
        return TensorShape(self._values._sizes)

    @property
    def tensor_on_device(self) -> TensorData | None:
        return self._values.tensor_on_device

    @property
    def allocator(self) -> TensorCachingAllocator | None:
        return self._values.allocator

    def numpy(self) -> HostArray:
        """Return the values, shared: (n, h, w, c), or all 8 axes if S, R, T or D is above 1."""
        return self._values.numpy().reshape(self.shape._shortest(4))

    def to_read_only_array(self) -> HostArray:
        """Return a flat copy of the values."""
        return self._values.to_read_only_array()

    def reshape(self, new_shape: Iterable[int]) -> Self:
        """Return a tensor with the same storage and another shape of the same length."""
        return self._adopting(self._values.shallow_reshape(TensorShape(new_shape)))

    def shallow_copy(self) -> Self:
        return self.reshape(self.shape)

    def deep_copy(self) -> Self:
        return self._adopting(self._values.deep_copy())

    def take_ownership(self) -> None:
        """Leave the allocator, and so outlive the `BurstCPUOps` that made this tensor."""
        self._values.take_ownership()

    def dispose(self) -> None:
        self._values.dispose()

    def _position(self, index: int | tuple[int, ...]) -> int:
        if not isinstance(index, tuple):
            return index
        sizes = (self.flat_height, self.flat_width) if len(index) == 2 else self.shape._shortest(min(len(index), 8))
        return sentis.TensorShape(sizes).ravel_index(index)

    def __getitem__(self, index: int | tuple[int, ...]) -> float:
        """`[i]` counts through all values, `[n, c]` through those of sample n, and `[n, h, w, c]` names one."""
        return float(self._values[self._position(index)])

    def __setitem__(self, index: int | tuple[int, ...], value: float) -> None:
        self._values[self._position(index)] = value

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        return self._values.__array__(dtype, copy).reshape(self.shape._shortest(4))

    def __dlpack__(self, **options: Any) -> Any:
        return _dlpack.export(self.numpy(), **options)

    def __dlpack_device__(self) -> Any:
        return self._values.__dlpack_device__()

    def __repr__(self) -> str:
        return f"Tensor{self.shape}"
