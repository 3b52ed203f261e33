"""Several images of each capture as one tensor, so that a kernel can choose among them by address."""

import functools
from collections.abc import Sequence

import numpy as np

from gtpipe._integers import ceil_div
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.tensor_column import LazyTensor, Rows, Shape, TensorColumn, array_to_fill, taken
from gtpipe.pipelines.trace.host import Host

# The sides of a canvas are multiples of this, so that few shapes reach the kernels.
_CANVAS_STEP = 128


class StackedColumn(TensorColumn):
    """For each capture, `count` consecutive tensors of `flat`, which have one shape, along a new first axis."""

    shape: Shape

    def __init__(self, flat: TensorColumn, count: int, dtype: np.dtype[np.generic]) -> None:
        assert flat.shape is not None
        self.flat, self._count, self._dtype, self.shape = flat, count, dtype, (count, *flat.shape)

    def __len__(self) -> int:
        return len(self.flat) // self._count

    def take(self, rows: Rows) -> "StackedColumn":
        places = [row * self._count + at for row in taken(range(len(self)), rows) for at in range(self._count)]
        return StackedColumn(self.flat.take(places), self._count, self._dtype)

    def read_into(self, out: Array) -> None:
        self.flat.read_into(out.reshape(len(self.flat), *self.shape[1:]))

    def _read_row(self, row: int, out: Array | None) -> Array:
        values = array_to_fill(out, self.shape, self._dtype)
        self.take([row]).read_into(values[None])
        return values


class StackedSources(Host):
    """Columns of the source, which start with the height and the width, as a `StackedColumn`. Null if any is.

    If their sizes may vary, each tensor lies on a canvas.
    """

    def __init__(self, columns: Sequence[Host], dtype: np.dtype[np.generic], sizes_vary: bool) -> None:
        super().__init__(_stacked, *columns, dtype=dtype, sizes_vary=sizes_vary)


def _stacked(*columns: TensorColumn, dtype: np.dtype[np.generic], sizes_vary: bool) -> StackedColumn | None:
    if any(column.shape is None for column in columns):
        return None
    order = np.arange(len(columns) * len(columns[0])).reshape(len(columns), -1).T.ravel()
    flat = TensorColumn.concatenate(columns).take(order.tolist())
    return StackedColumn(on_canvases(list(filter(None, flat)), dtype) if sizes_vary else flat, len(columns), dtype)


def canvas_for(shapes: Sequence[Shape]) -> Shape:
    """The height and the width of a canvas that has room for each of these images."""
    sides = (max(shape[axis] for shape in shapes) for axis in range(2))
    return tuple(ceil_div(side + 1, _CANVAS_STEP) * _CANVAS_STEP for side in sides)


def on_canvases(images: Sequence[LazyTensor], dtype: np.dtype[np.generic]) -> TensorColumn:
    """Put images of any sizes at the top left of tensors of one shape.

    One more row and column repeat an image's last, for interpolation at its edge. The rest is never written.
    """
    shape = *canvas_for([image.shape for image in images]), *images[0].shape[2:]
    return TensorColumn.of(LazyTensor(shape, functools.partial(_on_canvas, image, shape, dtype)) for image in images)


def _on_canvas(image: LazyTensor, shape: Shape, dtype: np.dtype[np.generic], out: Array | None) -> Array:
    canvas, (height, width) = array_to_fill(out, shape, dtype), image.shape[:2]
    canvas[:height, :width] = image.read()
    canvas[height, :width] = canvas[height - 1, :width]
    canvas[: height + 1, width] = canvas[: height + 1, width - 1]
    return canvas
