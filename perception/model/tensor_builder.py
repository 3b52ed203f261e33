"""Conversions between tensors and Unity's small value types."""

import numpy as np
import numpy.typing as npt

from gtpipe.errors import ArgumentError, ArgumentTypeError
from gtpipe.perception.model.element_type import Array, ElementType
from gtpipe.perception.model.tensor import Tensor

_ELEMENT_TYPES = {
    (4,): ElementType.BYTE,
    (2,): ElementType.FLOAT,
    (3,): ElementType.FLOAT,
    (3, 3): ElementType.FLOAT,
}


class TensorBuilder:
    """Converts small values to tensors and back. Unlike Unity's, it checks the whole shape on the way back."""

    @staticmethod
    def to_tensor(value: npt.ArrayLike) -> Tensor:
        """Convert a Color32 (4 bytes), a Vector2, a Vector3 or a float3x3 (3 rows), told apart by their shapes.

        As in Unity, a matrix is stored column by column: element [i, j] is row j, column i.
        """
        try:
            array = np.asarray(value)
        except ValueError:
            raise ArgumentError(f"The rows of {value!r} differ in length.") from None
        if array.dtype.kind not in "iuf":
            raise ArgumentTypeError(f"Expected numbers, but got {value!r}.")
        if array.shape not in _ELEMENT_TYPES:
            raise ArgumentError(
                f"Shape {array.shape} is no Color32 (4,), Vector2 (2,), Vector3 (3,) or float3x3 (3, 3). "
                "Use Tensor.from_numpy."
            )
        element_type = _ELEMENT_TYPES[array.shape]
        is_color = element_type is ElementType.BYTE
        if is_color and (array.dtype.kind == "f" or array.min() < 0 or array.max() > 255):
            raise ArgumentError(
                f"A Color32 is four integers from 0 to 255, but got {value!r}. For a quaternion, use Tensor.from_numpy."
            )
        return Tensor.from_numpy(array.T.astype(element_type.dtype))

    @staticmethod
    def to_color32(tensor: Tensor) -> tuple[int, int, int, int]:
        return tuple(_elements(tensor, "Color32", (4,)).tolist())

    @staticmethod
    def to_vector2(tensor: Tensor) -> tuple[float, float]:
        return tuple(_elements(tensor, "Vector2", (2,)).tolist())

    @staticmethod
    def to_vector3(tensor: Tensor) -> tuple[float, float, float]:
        return tuple(_elements(tensor, "Vector3", (3,)).tolist())

    @staticmethod
    def to_float3x3(tensor: Tensor) -> Array:
        """Return the matrix, indexed [row, column]."""
        return _elements(tensor, "float3x3", (3, 3)).T.copy()


def _elements(tensor: Tensor, name: str, shape: tuple[int, ...]) -> Array:
    wanted = f"A {name} comes from a {_ELEMENT_TYPES[shape]} tensor of shape {shape}"
    if not isinstance(tensor, Tensor) or tensor.element_type is not _ELEMENT_TYPES[shape]:
        raise ArgumentTypeError(f"{wanted}, but got {tensor!r}.")
    if tensor.shape != shape:
        raise ArgumentError(f"{wanted}, but got {tensor!r}.")
    return tensor.numpy()
