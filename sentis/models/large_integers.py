"""Constants of int64 that 32 bits cannot hold.

Exporters write them to mean "no limit", as for the end of a slice, and clamping keeps that meaning. Any other use
would give a wrong result, so it is refused.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import numpy.typing as npt

from gtpipe.sentis.graph.expr import INT_MAX, INT_MIN
from gtpipe.sentis.models.model import Model

_PASSING_ON = {
    "Identity",
    "Reshape",
    "Squeeze",
    "Unsqueeze",
    "Transpose",
    "Expand",
    "Concat",
    "Split",
    "Gather",
    "Where",
}
_LIMITING = {"Min", "Max", "Clip", "NonMaxSuppression", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}


def has_large_integers(values: npt.ArrayLike) -> bool:
    array = np.asarray(values)
    return array.dtype.kind == "i" and bool(((array < INT_MIN) | (array > INT_MAX)).any())


def refused_uses(model: Model, constants: Iterable[str]) -> Iterator[str]:
    """Put into words each use that needs the true values of these constants."""
    large = set(constants)
    for layer in model.layers:
        name = layer.operator
        # Only what a slice is taken from reaches its result.
        is_given = large.intersection(layer.inputs[:1] if name == "Slice" else layer.inputs)
        if name == "ConstantOfShape" and has_large_integers(layer.attributes.get("value", 0)):
            large.update(layer.outputs)
        elif is_given and (name in {*_PASSING_ON, "Slice"} or layer.attributes.get("to") == "int64"):
            large.update(filter(None, layer.outputs))
        elif is_given and name not in {*_LIMITING, "Shape", "Size"}:
            yield f"{name} on integers of more than 32 bits"
    yield from ("outputs of integers of more than 32 bits" for each in model.outputs if each.name in large)
