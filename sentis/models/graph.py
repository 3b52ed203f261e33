"""`ModelGraph`: tracing a model's layers through `Ops`, for inputs of known shapes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gtpipe.errors import ArgumentError, BackendError, GtpipeError
from gtpipe.sentis.graph.tracing import TracingOps
from gtpipe.sentis.interface import Ops
from gtpipe.sentis.models.folding import FoldingOps, Known
from gtpipe.sentis.models.model import Layer, Model
from gtpipe.sentis.models.operators import OPERATORS
from gtpipe.sentis.ops.declaration import Ragged
from gtpipe.sentis.symbolic import SymbolicTensorShape


class Stop(NamedTuple):
    """Where tracing had to stop, since what follows depends on values that only running gives."""

    position: int
    """Of the first layer that was not traced."""
    needed: Sequence[str] = ()
    """The tensors whose values that layer must know."""


def unsupported(layer: Layer) -> list[str]:
    """Put into words what keeps a layer from running, apart from its types."""
    if layer.operator not in OPERATORS:
        return [layer.operator]
    return [f"{layer.operator} {what}" for what in OPERATORS[layer.operator].unsupported(layer)]


class ModelGraph:
    """The layers that some outputs need, by default all, with those folded that depend on no input."""

    def __init__(self, model: Model, outputs: Sequence[str] | None = None) -> None:
        self.inputs, self.opset = list(model.inputs), model.default_opset_version
        self.outputs = [each.name for each in model.outputs] if outputs is None else list(outputs)
        given = {each.name for each in self.inputs}
        needed, layers = set(self.outputs) - given, []
        for layer in reversed(model.layers):
            if needed.intersection(layer.outputs):
                needed = needed.union(layer.inputs) - given - {"", *layer.outputs}
                layers.append(layer)
        constants: dict[str, Any] = {each.name: Known(each.weights) for each in model.constants if each.name in needed}
        if missing := needed - constants.keys():
            raise ArgumentError(f"No input, constant or earlier layer of the model is called '{min(missing)}'.")
        if problems := [problem for layer in layers for problem in unsupported(layer)]:
            raise ArgumentError(f"The model needs what is not supported: {'; '.join(dict.fromkeys(problems))}.")
        self.layers: list[Layer] = []
        ops = FoldingOps(TracingOps())
        for layer in reversed(layers):
            is_constant = all(name in constants for name in layer.inputs if name)
            results = self._traced(ops, layer, constants) if is_constant else {}
            if results and all(isinstance(result, Known) for result in results.values()):
                constants |= results
            else:
                self.layers.append(layer)
        used = self.needed_from(0)
        self.constants: dict[str, Known] = {name: value for name, value in constants.items() if name in used}

    def needed_from(self, position: int) -> set[str]:
        """Name the tensors that are outputs, or that the layers from this position on read."""
        return {*self.outputs, *(name for layer in self.layers[position:] for name in layer.inputs)}

    def check_shapes(self, shapes: Mapping[str, SymbolicTensorShape]) -> None:
        """Raise unless each input has a shape that the model declares."""
        for each in self.inputs:
            if each.name not in shapes:
                raise ArgumentError(f"The model's input {each} has not been given.")
            if not each.shape.is_compatible(shapes[each.name]):
                raise ArgumentError(f"The model takes {each}, but the shape {shapes[each.name]} came.")

    def trace(self, ops: Ops, tensors: dict[str, Any], start: int = 0) -> Stop:
        """Trace the layers from `start` on, as far as possible, and add their results to `tensors`."""
        folding = FoldingOps(ops)
        for position, layer in enumerate(self.layers[start:], start):
            plain = OPERATORS[layer.operator].plain_inputs(layer)
            if needed := [name for name in plain if not isinstance(tensors[name], Known)]:
                return Stop(position, needed)
            results = self._traced(folding, layer, tensors)
            tensors |= results
            if any(isinstance(result, Ragged) for result in results.values()):
                return Stop(position + 1)
        return Stop(len(self.layers))

    def _traced(self, ops: Ops, layer: Layer, tensors: Mapping[str, Any]) -> dict[str, Any]:
        place = f"The model's layer '{layer.name}' ({layer.operator})"
        try:
            results = OPERATORS[layer.operator].trace(ops, layer, tensors, self.opset)
        except MemoryError:
            raise BackendError(f"{place} needs more memory than there is.") from None
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:
            # A file can hold any attributes and constants, so NumPy's complaints about them are the file's faults too.
            cause = error if isinstance(error, GtpipeError) else f"{type(error).__name__}: {error}."
            raise ArgumentError(f"{place} does not fit its inputs. {cause}") from None
        given = {each.name for each in self.inputs}
        return {name: result for name, result in zip(layer.outputs, results, strict=False) if name not in {"", *given}}
