"""A whole model as one composite op, so that it is fused with the ops around it."""

import functools
from collections.abc import Sequence
from typing import Any

from gtpipe.errors import ArgumentError
from gtpipe.sentis.enums import DataType
from gtpipe.sentis.graph.tracing import Input, TracingOps
from gtpipe.sentis.models.folding import Known
from gtpipe.sentis.models.graph import ModelGraph
from gtpipe.sentis.models.segments import REMEMBERED_SHAPES
from gtpipe.sentis.ops.declaration import Builder, Numbers, Op, Operand, Ragged
from gtpipe.sentis.symbolic import SymbolicTensorShape

# Lengths that suit strides of 32 and patches of 14 or 16. An output's length that is the same for both is fixed.
_TRIAL_LENGTHS = 224, 448

_Forms = tuple[tuple[DataType, tuple[int, ...]], ...]


class FusedModel:
    """Calling it with `ops` and the model's inputs gives its outputs. The inputs' lengths need not be known yet."""

    def __init__(self, graph: ModelGraph) -> None:
        self.graph = graph
        self._op = Op("model", self._rule)
        self._results_for = functools.lru_cache(REMEMBERED_SHAPES)(self._traced_alone)

    def __call__(self, ops: Builder, tensors: Sequence[Operand]) -> list[Any]:
        results: list[Any] = self._op(ops, tensors)
        return results

    def _rule(self, ops: Builder, tensors: Sequence[Numbers]) -> list[Operand]:
        if not isinstance(ops, TracingOps):
            return [ops.copy(each) if isinstance(each, Known) else each for each in self._traced(ops, tensors)]
        # A pipeline is traced many times, and needs only the results' shapes.
        self._check(tensors)
        try:
            trials = [self._results_for(self._filled_in(tensors, length)) for length in _TRIAL_LENGTHS]
        except ArgumentError as error:
            if all(each.shape.is_fully_known() for each in tensors):
                raise
            raise ArgumentError(
                f"The size of its input varies, and a trial size failed. Resize first. {error}"
            ) from None
        return [
            Operand(data_type, SymbolicTensorShape([a if a == b else None for a, b in zip(one, other, strict=True)]))
            for (data_type, one), (_, other) in zip(*trials, strict=True)
        ]

    def _filled_in(self, tensors: Sequence[Operand], length: int) -> _Forms:
        """Give each unknown length the one that the model declares, or else this one."""
        forms = []
        for tensor, declared in zip(tensors, self.graph.inputs, strict=True):
            choices = ((dim, declared.shape[axis]) for axis, dim in enumerate(tensor.shape))
            sizes = tuple(next((dim.value for dim in dims if dim.is_value), length) for dims in choices)
            forms.append((tensor.data_type, sizes))
        return tuple(forms)

    def _check(self, tensors: Sequence[Operand]) -> None:
        self.graph.check_shapes({each.name: x.shape for each, x in zip(self.graph.inputs, tensors, strict=True)})

    def _traced_alone(self, forms: _Forms) -> _Forms:
        results = self._traced(TracingOps(), [Input(*form) for form in forms])
        return tuple((each.data_type, each.sizes) for each in results)

    def _traced(self, ops: Builder, inputs: Sequence[Operand]) -> list[Operand]:
        self._check(inputs)
        graph = self.graph
        tensors: dict[str, Any] = {
            **graph.constants,
            **{each.name: x for each, x in zip(graph.inputs, inputs, strict=True)},
        }
        stop = graph.trace(ops, tensors)
        if stop.needed or any(isinstance(each, Ragged) for each in tensors.values()):
            layer = graph.layers[stop.position - (not stop.needed)]
            raise ArgumentError(
                f"The shape of its layer '{layer.name}' ({layer.operator}) depends on the data, so only a worker can "
                "run it. Export the model without that part, or take an earlier layer as the output."
            )
        return [tensors[name] for name in graph.outputs]
