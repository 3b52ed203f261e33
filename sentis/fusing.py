"""The `fused` decorator, which runs a user's function over `Ops` as one op."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from gtpipe.errors import ArgumentTypeError
from gtpipe.sentis.graph.tracing import RaggedSymbol
from gtpipe.sentis.interface import Ops
from gtpipe.sentis.ops.declaration import Builder, Composed, Numbers, Op, Operand, parts


def fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate `function(ops, *tensors)` so that its ops share kernels. It returns a tensor or a list of them.

    It is traced for each new set of shapes and not run again, so its result must depend on its tensors alone.
    """

    def rule(ops: Builder, tensors: Sequence[Numbers]) -> Composed:
        result = function(ops, *tensors)
        composed: Composed = list(result) if isinstance(result, tuple) else result
        for part in parts(composed):
            if not isinstance(part, Operand) or isinstance(part, RaggedSymbol):
                raise ArgumentTypeError(f"It must return results of `ops` whose shapes are known, not {part!r:.80}.")
        return composed

    op = Op(getattr(function, "__name__", "fused"), rule)

    @functools.wraps(function)
    def call(ops: Ops, *tensors: Any) -> Any:
        return op(ops, tensors)

    return call
