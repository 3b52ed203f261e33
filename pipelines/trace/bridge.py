"""Converting between Perception's eight element types and Sentis's two.

Byte, Char and Bool widen as a kernel loads them and narrow as it stores them. Uint, Long and Double are
converted on the host, where it can be checked that no value changes.
"""

import numpy as np

from gtpipe.errors import DataError
from gtpipe.perception.model.element_type import Array, ElementType
from gtpipe.perception.model.tensor_column import TensorColumn
from gtpipe.sentis.enums import DataType

WIDE_TYPES = ElementType.UINT, ElementType.LONG, ElementType.DOUBLE
NARROW_TYPES = ElementType.BYTE, ElementType.CHAR, ElementType.BOOL
ELEMENT_TYPES = {DataType.FLOAT: ElementType.FLOAT, DataType.INT: ElementType.INT}


def data_type_of(element_type: ElementType) -> DataType:
    """The type in which ops compute with these elements."""
    return DataType.FLOAT if element_type.dtype.kind == "f" else DataType.INT


def narrowed(tensors: TensorColumn, name: str, data_type: DataType) -> TensorColumn:
    """Convert tensors of a wide type to `data_type` as they are read. That raises if a value would change."""

    def convert(wide: Array) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            narrow = wide.astype(data_type.dtype)
            changed = (narrow != wide) & (wide == wide)
        if changed.any():
            raise DataError(
                f"'{name}' holds {wide[changed][0]}, which would change as the {data_type} that steps compute "
                "in. Add a 'cast' step to say how to convert it."
            )
        return narrow

    return tensors.map(convert)
