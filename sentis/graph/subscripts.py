"""NumPy's indexing and reshaping of a traced tensor, written in ops."""

import math
import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from gtpipe.errors import ArgumentError, ArgumentTypeError
from gtpipe.sentis.graph.arithmetic import as_array
from gtpipe.sentis.graph.expr import INT_MAX, INT_MIN
from gtpipe.sentis.ops.declaration import Operand
from gtpipe.sentis.storage import HostArray
from gtpipe.sentis.symbolic import SymbolicTensorDim

if TYPE_CHECKING:
    from gtpipe.sentis.graph.tracing import Symbol

_NO_MASKS = "A mask cannot be an index, since the result's shape would depend on the data. Use np.where(mask, a, b)."
NO_TRACED_INDEX = "A traced tensor cannot be an index. To look values up, use ops.gather(table, indices, axis)."


def indexed(x: "Symbol", key: Any) -> "Symbol":
    """Return `x[key]`, for integers, slices, None, `...` and one constant array of integers."""
    items = [_checked(item) for item in (key if isinstance(key, tuple) else (key,))]
    ellipses = sum(item is Ellipsis for item in items)
    unnamed = x.rank - sum(item is not None and item is not Ellipsis for item in items)
    if ellipses > 1 or unnamed < 0:
        raise ArgumentError(f"The index has more than one `...`, or more axes than {x!r}.")
    arrays = sum(isinstance(item, np.ndarray) for item in items)
    if arrays and arrays + sum(isinstance(item, int) for item in items) > 1:
        raise ArgumentError("A list as an index goes only with slices. Index one axis after the other.")
    axis = 0
    for item in items:
        if item is Ellipsis:
            axis += unnamed
        elif item is None:
            x, axis = x.apply("unsqueeze", [axis]), axis + 1
        elif isinstance(item, slice):
            x, axis = _sliced(x, item, axis), axis + 1
        elif isinstance(item, int):
            _check_bounds(x, np.asarray(item), axis)
            x = _sliced(x, slice(item, item + 1 or None), axis).apply("squeeze", [axis])
        else:
            if not x.shape[axis].is_value:
                raise ArgumentError(f"A list cannot index axis {axis} of {x!r}, whose length varies.")
            _check_bounds(x, item, axis)
            x, axis = x.apply("gather", item, axis), axis + item.ndim
    return x


def _checked(item: Any) -> Any:
    """Return one part of an index as None, `...`, a slice, an int or an array of integers."""
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    if isinstance(item, Operand):
        raise ArgumentTypeError(_NO_MASKS if getattr(item, "is_bool", False) else NO_TRACED_INDEX)
    array = as_array(item)
    if array.dtype.kind not in "iu":
        raise ArgumentTypeError(_NO_MASKS if array.dtype.kind == "b" else f"An index is an integer, not {item!r:.80}.")
    return array if array.ndim else int(array)


def _check_bounds(x: "Symbol", indices: HostArray, axis: int) -> None:
    if x.shape[axis].is_value:
        length = x.shape[axis].value
        if len(outside := indices[(indices < -length) | (indices >= length)]):
            raise ArgumentError(f"The index {outside[0]} lies outside axis {axis} of {x!r}.")


def _integer(value: Any) -> int:
    """Return an integer or a known length as an int, held within 32 bits."""
    number = operator.index(as_array(value).item() if isinstance(value, SymbolicTensorDim) else value)
    return min(max(number, -INT_MAX), INT_MAX)


def _sliced(x: "Symbol", part: slice, axis: int) -> "Symbol":
    start, stop, step = (None if each is None else _integer(each) for each in (part.start, part.stop, part.step))
    if step is not None and step < 0:
        # Going backward, the op clamps a start that NumPy finds empty. So reverse the whole axis, and go forward.
        x = x.apply("slice", [-1], [INT_MIN], [axis], [-1])
        start, stop, step = None if start is None else ~start, None if stop is None else ~stop, -step
    bounds = start or 0, INT_MAX if stop is None else stop, 1 if step is None else step
    return x if bounds == (0, INT_MAX, 1) else x.apply("slice", [bounds[0]], [bounds[1]], [axis], [bounds[2]])


def reshaped(x: "Symbol", shape: Iterable[Any]) -> "Symbol":
    """Return x in a shape of which one length may be -1."""
    sizes = list(map(_integer, shape))
    if sizes.count(-1) == 1:
        if not x.shape.is_fully_known():
            raise ArgumentError(f"The length -1 cannot be worked out for {x!r}, whose size varies. Resize it first.")
        sizes[sizes.index(-1)] = math.prod(x.sizes) // max(-math.prod(sizes), 1)
    return x.apply("reshape", sizes)
