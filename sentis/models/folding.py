"""Constant folding: ops whose operands are all known are computed at once, by their NumPy references.

Models compute their shapes in the graph. With the inputs' shapes known, all of that folds away.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from gtpipe.sentis.enums import DataType
from gtpipe.sentis.graph.expr import INT_MAX, INT_MIN
from gtpipe.sentis.graph.tracing import Constant, Symbol, TracingOps
from gtpipe.sentis.interface import Ops
from gtpipe.sentis.ops.declaration import Op, Operand, operands_of, parts, replace_operands
from gtpipe.sentis.storage import HostArray
from gtpipe.sentis.symbolic import SymbolicTensorShape

# A larger result is left to the kernels, unless its operands are as large.
_MOST_FOLDED = 1 << 22
# The references of these loop in Python.
_SLOW = {"max_pool", "average_pool", "gather_nd", "scatter_nd", "scatter_elements", "grid_sample", "roi_align"}
_MOST_FOLDED_SLOWLY = 1 << 12


def narrowed(values: npt.ArrayLike) -> HostArray:
    """Convert to a read-only, contiguous array of float32 or int32. Wider integers are clamped, as Unity does."""
    array = np.asarray(values)
    if array.dtype.kind in "iu" and not np.can_cast(array.dtype, np.int32):
        array = np.asarray(np.clip(array, max(INT_MIN, np.iinfo(array.dtype).min), INT_MAX))
    with np.errstate(over="ignore"):
        array = np.require(array, np.float32 if array.dtype.kind == "f" else np.int32, ["C", "A"]).view()
    array.flags.writeable = False
    return array


class Known(Constant):
    """A constant that shares its array, so that a model's weights are held once for all shapes."""

    def __init__(self, values: npt.ArrayLike) -> None:
        self.values = narrowed(values)
        data_type = DataType.FLOAT if self.values.dtype.kind == "f" else DataType.INT
        Symbol.__init__(self, data_type, SymbolicTensorShape(self.values.shape))

    @classmethod
    def typed_as(cls, x: Operand, value: "Operand | npt.ArrayLike") -> Operand:
        """Turn a number or an array into a constant of the type of x."""
        return value if isinstance(value, Operand) else cls(np.asarray(value, x.data_type.dtype))

    @functools.cached_property
    def transposed(self) -> "Known":
        return Known(self.values.T)


class FoldingOps(Ops):
    """Computes the calls whose tensors are all `Known`, and passes the others on to `inner`."""

    def __init__(self, inner: Ops) -> None:
        self._inner = inner

    def _apply(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        arguments = op.bind(args, kwargs)
        operands = operands_of(arguments)
        if op.reference and op.name != "nms" and all(isinstance(each, Known) for each in operands):
            checked, result = op.infer(arguments, TracingOps())
            given = max((each.values.size for each in operands), default=0)
            most = _MOST_FOLDED_SLOWLY if op.name in _SLOW else max(_MOST_FOLDED, given)
            first = parts(result)[0]
            if math.prod(dim.value for dim in first.shape) <= most:
                with np.errstate(all="ignore"):
                    values = op.reference(*(replace_operands(each, _values) for each in checked.values()))
                    if isinstance(result, list):
                        return list(map(Known, values))
                    return Known(np.asarray(values).astype(first.data_type.dtype, copy=False))
        return self._inner._apply(op, (), arguments)


def _values(constant: Known) -> HostArray:
    return constant.values
