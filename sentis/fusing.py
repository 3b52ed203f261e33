"""The `fused` decorator, which runs a user's function over `Ops` as one op."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from gtpipe.errors import ArgumentTypeError
from gtpipe.sentis.graph.recording import Recording
from gtpipe.sentis.graph.tracing import Input, RaggedSymbol, Symbol, TracingOps
from gtpipe.sentis.interface import Ops
from gtpipe.sentis.ops.declaration import Builder, Composed, Numbers, Op, Operand


def fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate `function(ops, *tensors)` so that its ops share kernels. It returns a tensor or a list of them.

    It is traced for each new set of shapes and not run again, so its result must depend on its tensors alone.
    """

    def rule(ops: Builder, tensors: Sequence[Numbers]) -> Composed:
        inputs = [Input(each.data_type, each.shape) for each in tensors]
        result = function(TracingOps(), *inputs)
        for part in result if isinstance(result, list | tuple) else [result]:
            if not isinstance(part, Operand) or isinstance(part, RaggedSymbol):
                raise ArgumentTypeError(f"It must return results of `ops` whose shapes are known, not {part!r:.80}.")
        made = Recording(inputs, result).replay(ops, tensors)
        composed: Composed = list(made) if isinstance(made, tuple) else made
        return composed

    op = Op(getattr(function, "__name__", "fused"), rule)

    @functools.wraps(function)
    def call(ops: Ops, *tensors: Any) -> Any:
        is_traced = isinstance(ops, TracingOps) and all(isinstance(each, Symbol) for each in tensors)
        return function(ops, *tensors) if is_traced else op(ops, tensors)

    return call
