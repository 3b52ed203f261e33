"""How an ONNX operator is declared: as an op that already is it, or as a function over `Ops`.

The parameters say all that it supports. A node's inputs fill them in order, and its attributes by name. An input for a
parameter that takes no tensor, such as a shape, arrives as plain numbers. Whatever has no parameter is refused.

A function sees known shapes only. It may ask for the `opset`, and for the layer's `output_count` and `element_type`.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from gtpipe._arguments import coerce
from gtpipe.errors import UsageError
from gtpipe.sentis.models.folding import Known
from gtpipe.sentis.models.model import Layer
from gtpipe.sentis.ops import OPS
from gtpipe.sentis.ops.declaration import Builder, Op, Operand

_CONTEXT = "opset", "output_count", "element_type"


@dataclass(frozen=True)
class Operator:
    """One ONNX operator, in all the opsets that have it."""

    op: Op
    outputs: int | None = 1
    """How many of its outputs it can give. None for any number."""
    narrow: bool = False
    """It takes integers of 8 and 16 bits too, since none of its results can overflow them."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """For the attributes that older opsets lack."""
    only: Mapping[str, Any] = field(default_factory=dict)
    """The attributes that must have just this value."""
    inert: Sequence[str] = ()
    """The attributes that cannot change an inference in float32, such as the momentum of training."""

    @cached_property
    def _positional(self) -> list[str]:
        parameters = self.op.signature.parameters.values()
        return [each.name for each in parameters if each.kind is not each.KEYWORD_ONLY]

    @cached_property
    def _is_variadic(self) -> bool:
        return self._positional[0] in self.op.tensor_parameters and self.op.takes_list(self._positional[0])

    def _annotation(self, name: str) -> Any:
        return self.op.signature.parameters[name].annotation

    def has_attribute(self, name: str) -> bool:
        return name in self.op.signature.parameters and name not in _CONTEXT

    def parameters(self, layer: Layer) -> list[tuple[str, str]]:
        """Pair the name of each parameter with that of the input that fills it."""
        names = self._positional[:1] * len(layer.inputs) if self._is_variadic else self._positional
        return [(parameter, name) for parameter, name in zip(names, layer.inputs, strict=False) if name]

    def plain_inputs(self, layer: Layer) -> list[str]:
        """List the inputs whose values must be known before the layer can be traced."""
        return [name for parameter, name in self.parameters(layer) if parameter not in self.op.tensor_parameters]

    def unsupported(self, layer: Layer) -> Iterator[str]:
        """Put into words each input, output and attribute of the layer that this cannot honour."""
        if not self._is_variadic:
            extra = [at for at, name in enumerate(layer.inputs, 1) if name and at > len(self._positional)]
            yield from (f"with input {at}" for at in extra)
        if self.outputs is not None:
            yield from (f"with output {at}" for at, name in enumerate(layer.outputs, 1) if name and at > self.outputs)
        for name, value in layer.attributes.items():
            if not self._accepts(name, value):
                yield f"with {name} = {value!s:.40}" if isinstance(value, int | float | str) else f"with {name}"

    def _accepts(self, name: str, value: Any) -> bool:
        if not self.has_attribute(name):
            return name in self.inert or (name in self.only and np.array_equal(value, self.only[name]))
        try:
            coerce(name, self._converted(name, value), self._annotation(name))
        except (UsageError, ValueError):
            return False
        return True

    def _converted(self, name: str, value: Any) -> Any:
        """Give an input or an attribute the form that its parameter takes."""
        value = Known(value) if isinstance(value, np.ndarray) else value
        if isinstance(value, Known) and name not in self.op.tensor_parameters:
            value = value.values.ravel().tolist() if self.op.takes_list(name) else value.values.item()
        return bool(value) if self._annotation(name) is bool and isinstance(value, int) else value

    def trace(self, ops: Builder, layer: Layer, tensors: Mapping[str, Operand], opset: int) -> list[Any]:
        """Apply the layer to its inputs, which are among `tensors`, and list its results."""
        inputs = [(parameter, tensors[name]) for parameter, name in self.parameters(layer)]
        context = dict(zip(_CONTEXT, (opset, len(layer.outputs), layer.element_type), strict=True))
        given = {**self.defaults, **layer.attributes, **context, **dict(inputs)}
        if self._is_variadic:
            given[self._positional[0]] = [tensor for _, tensor in inputs]
        known = self.op.signature.parameters
        arguments = {name: self._converted(name, value) for name, value in given.items() if name in known}
        if self.op.reference:
            result = self.op(ops, **arguments)
        else:
            _, result = self.op.infer(self.op.bind((), arguments), ops)
        return result if isinstance(result, list) else [result]


OPERATORS: dict[str, Operator] = {}


def operator(name: str, **traits: Any) -> Callable[[Any], Any]:
    """Declare the decorated function, whose first parameter is `ops`, as the operator of that name."""

    def declare(rule: Callable[..., Any]) -> Callable[..., Any]:
        OPERATORS[name] = Operator(Op(name, rule), **traits)
        return rule

    return declare


def same_as_ops(names: str, **traits: Any) -> None:
    """Declare operators that are ops as they stand, with the attributes under the names of their parameters."""
    for name in names.split():
        (op,) = (each for each in OPS.values() if each.onnx == name)
        OPERATORS[name] = Operator(op, **traits)


def alias(name: str, of: str, **changes: Any) -> None:
    """Declare an operator that does what another does."""
    OPERATORS[name] = dataclasses.replace(OPERATORS[of], **changes)
