"""Perception's tensor: an element type, a shape and a dense, row-major buffer."""

import math
import operator
from collections.abc import Iterable
from typing import Any, SupportsIndex, TypeAlias

import numpy as np

from gtpipe import _dlpack
from gtpipe.errors import ArgumentError, ArgumentTypeError, OutOfRangeError
from gtpipe.perception.model.element_type import Array, ElementType

_PYTHON_TYPES = {"b": bool, "i": int, "u": int, "f": float}


class Tensor:
    """A dense array of one element type, as in Unity's Perception package.

    It is filled with zeros, or else it is a view of `buffer`, which must hold exactly `size` bytes.
    """

    __slots__ = ("_array",)
    ElementType: TypeAlias = ElementType

    def __init__(self, element_type: ElementType | str, shape: Iterable[SupportsIndex], buffer: Any = None) -> None:
        element_type = ElementType(element_type)
        lengths = _integers(shape, "shape")
        if any(length < 0 for length in lengths):
            raise ArgumentError(f"A shape has no negative lengths, but got {lengths}.")
        size = math.prod(lengths) * element_type.dtype.itemsize
        if buffer is not None:
            buffer = _contiguous_view(buffer)
            if buffer.nbytes != size:
                raise ArgumentError(
                    f"A {element_type} tensor of shape {lengths} takes {size} bytes, "
                    f"but the buffer holds {buffer.nbytes}."
                )
        try:
            self._array: Array = (
                np.zeros(lengths, element_type.dtype)
                if buffer is None
                else np.frombuffer(buffer, element_type.dtype).reshape(lengths)
            )
        except (ValueError, MemoryError) as error:
            raise ArgumentError(f"A tensor of shape {lengths} cannot be made: {error}") from None

    @classmethod
    def from_numpy(cls, array: Array | np.generic) -> "Tensor":
        """Make a tensor that shares the array's memory. It is a copy only if the array is not C-contiguous."""
        if not isinstance(array, np.ndarray | np.generic):
            raise ArgumentTypeError(f"Expected a NumPy array, but got {type(array).__name__}.")
        tensor = cls.__new__(cls)
        tensor._array = np.asarray(array, ElementType.from_dtype(array.dtype).dtype, order="C").view()
        return tensor

    @property
    def element_type(self) -> ElementType:
        return ElementType.from_dtype(self._array.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._array.shape

    @property
    def count(self) -> int:
        """The number of elements: 1 for an empty shape."""
        return self._array.size

    @property
    def size(self) -> int:
        """The number of bytes."""
        return self._array.nbytes

    @property
    def buffer(self) -> memoryview:
        """The bytes themselves, not a copy."""
        return self._array.reshape(-1).view(np.uint8).data

    def get_element_at(
        self, indices: Iterable[SupportsIndex], element_type: ElementType | str | None = None
    ) -> bool | int | float | str:
        """Return one element, a Char as a string. `element_type`, if given, must be the tensor's own."""
        index = self._checked_index(indices)
        if element_type is not None and ElementType(element_type) is not self.element_type:
            raise ArgumentTypeError(
                f"The tensor holds {self.element_type}, not {ElementType(element_type)}, and does not cast."
            )
        value: bool | int | float = self._array[index].item()
        return chr(int(value)) if self.element_type is ElementType.CHAR else value

    def set_element_at(self, indices: Iterable[SupportsIndex], value: bool | int | float | str | np.generic) -> None:
        """Store a NumPy scalar of exactly the element type, or the Python type that stands for it."""
        index = self._checked_index(indices)
        element = self._checked_element(value)
        if not self._array.flags.writeable:
            raise ArgumentError(
                "The tensor's buffer is read-only. Change Tensor.from_numpy(tensor.numpy().copy()) instead."
            )
        self._array[index] = element

    def numpy(self) -> Array:
        """Return the elements as a NumPy array, without a copy. It is read-only if the buffer is."""
        return self._array.view()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return _dlpack.export(self._array, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor.from_numpy, (self._array,)

    def __repr__(self) -> str:
        return f"Tensor({self.element_type}, {self.shape})"

    def _checked_index(self, indices: Iterable[SupportsIndex]) -> tuple[int, ...]:
        index = _integers(indices, "indices")
        if len(index) != len(self.shape):
            raise ArgumentError(
                f"A tensor of shape {self.shape} takes {len(self.shape)} indices, but got {len(index)}."
            )
        if not all(0 <= position < length for position, length in zip(index, self.shape, strict=True)):
            raise OutOfRangeError(f"Index {index} lies outside shape {self.shape}.")
        return index

    def _checked_element(self, value: Any) -> Any:
        dtype = self._array.dtype
        if isinstance(value, np.generic) and value.dtype == dtype:
            return value
        is_char = self.element_type is ElementType.CHAR
        wanted: Any = str if is_char else _PYTHON_TYPES[dtype.kind]
        if type(value) is not wanted:
            raise ArgumentTypeError(
                f"A {self.element_type} tensor takes {wanted.__name__} or numpy.{dtype} values and does not "
                f"cast, but got {type(value).__name__}."
            )
        try:
            with np.errstate(over="raise"):
                return dtype.type(ord(value) if is_char else value)
        except (TypeError, OverflowError, FloatingPointError):
            raise ArgumentError(f"{value!r} does not fit in one {self.element_type}.") from None


def _integers(values: Iterable[SupportsIndex], name: str) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise ArgumentTypeError(f"{name} must be a sequence of integers, but got {values!r}.") from None


def _contiguous_view(buffer: Any) -> memoryview:
    try:
        view = memoryview(buffer)
    except (TypeError, ValueError):
        raise ArgumentTypeError(f"buffer must be bytes-like, but got {type(buffer).__name__}.") from None
    if not view.c_contiguous:
        raise ArgumentError("buffer must be C-contiguous. Tensor.from_numpy copies an array that is not.")
    return view
