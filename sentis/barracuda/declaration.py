"""How a Barracuda method is declared: as a composite of Sentis's ops, so that its changes of layout fuse."""

from collections.abc import Callable, Sequence
from typing import Any

from gtpipe.sentis.barracuda.shape import TensorShape
from gtpipe.sentis.ops.declaration import Builder, Op, Operand, require

METHODS: dict[str, Op] = {}


def method(rule: Callable[..., Any]) -> Op:
    """Declare a function over a `Builder`. Its tensors come and go as (n, c), (n, h, w, c) or with 8 axes."""
    name = rule.__name__.removeprefix("_")
    METHODS[name] = Op(name, rule)
    return METHODS[name]


def shape_of(x: Operand) -> TensorShape:
    """Return the Barracuda shape of x."""
    return TensorShape(x.sizes)


def shaped(ops: Builder, x: Operand, sizes: Sequence[int]) -> Any:
    """Reshape x, unless it has those sizes already."""
    return x if x.sizes == tuple(sizes) else ops.reshape(x, sizes)


def as_image(ops: Builder, name: str, x: Operand) -> Any:
    """Reshape x to (n, h, w, c)."""
    sizes = shape_of(x)._shortest(4)
    require(len(sizes) == 4, name, "have 1 as its S, R, T and D", x)
    return shaped(ops, x, sizes)


def as_matrix(ops: Builder, name: str, x: Operand) -> Any:
    """Reshape x to (flat_height, flat_width)."""
    shape = shape_of(x)
    require(shape[:2] == (1, 1), name, "have 1 as its S and R", x)
    return shaped(ops, x, (shape.flat_height, shape.flat_width))


def number(ops: Builder, value: float) -> Any:
    """Make a tensor of rank 0."""
    return ops.constant_of_shape([], value)
