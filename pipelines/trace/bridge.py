"""Between Perception's eight element types and Sentis's two.

Byte, Char and Bool widen as a kernel loads them and narrow as it stores them. Uint, Long and Double are
converted on the host, where it can be checked that no value changes.
"""

from collections.abc import Callable, Sequence

import numpy as np

from gtpipe.errors import DataError
from gtpipe.perception.model.captures import ArrayCell, Cell
from gtpipe.perception.model.element_type import Array, ElementType
from gtpipe.sentis.enums import DataType

WIDE_TYPES = ElementType.UINT, ElementType.LONG, ElementType.DOUBLE
NARROW_TYPES = ElementType.BYTE, ElementType.CHAR, ElementType.BOOL
ELEMENT_TYPES = {DataType.FLOAT: ElementType.FLOAT, DataType.INT: ElementType.INT}


def data_type_of(element_type: ElementType) -> DataType:
    return DataType.FLOAT if element_type.dtype.kind == "f" else DataType.INT


class ConvertedCell(Cell):
    """Another cell's values, converted as they are read."""

    def __init__(self, cell: Cell, convert: Callable[[Array], Array]) -> None:
        self.shape = cell.shape
        self._cell, self._convert = cell, convert

    def read(self, out: Array | None = None) -> Array:
        return ArrayCell(self._convert(self._cell.read())).read(out)


def exact_cells(cells: Sequence[Cell | None], name: str, data_type: DataType) -> list[Cell | None]:
    """Cells of a wide type as cells of `data_type` that refuse to change a value."""

    def convert(wide: Array) -> Array:
        with np.errstate(over="ignore"):
            narrow = wide.astype(data_type.dtype)
        changed = (narrow != wide) & (wide == wide)
        if changed.any():
            raise DataError(
                f"'{name}' holds {wide[changed][0]}, which would change as the {data_type} that steps compute "
                "in. Add a 'cast' step to say how to convert it."
            )
        return narrow

    return [cell and ConvertedCell(cell, convert) for cell in cells]
