"""Running pipelines on the ops' NumPy references, which other tests hold the kernels to.

Each random chain of steps would otherwise compile kernels of its own, for several seconds.
"""

import numpy as np
import pytest
from op_examples import listed

from gtpipe.pipelines.backends.cpu import CPUBackend
from gtpipe.pipelines.runtime import compiled_graph
from gtpipe.pipelines.runtime.backend import Unread
from gtpipe.sentis.graph.tracing import Constant, ancestors
from gtpipe.sentis.models.folding import FoldingOps, Known
from gtpipe.sentis.ops.declaration import replace_operands


def _gather_nd(x, indices, batch_dims):
    """The reference takes one pixel at a time, which is too slow for whole frames."""
    assert not batch_dims
    places = np.moveaxis(indices, -1, 0)
    return x[tuple(np.clip(each, -size, size - 1) for each, size in zip(places, x.shape, strict=False))]


def _results(op, arguments):
    if op.name == "nms":  # a program gives it padded, with its length
        kept = op.reference(*arguments)
        return np.pad(kept, (0, len(arguments[0]) - len(kept)), constant_values=-1), len(kept)
    if op.reference is None:  # a model's layers, on constants, fold away
        known = [replace_operands(value, Known, np.ndarray) for value in arguments]
        return [each.values for each in listed(op.rule(FoldingOps(None), *known))]
    return listed((_gather_nd if op.name == "gather_nd" else op.reference)(*arguments))


class ReferenceProgram:
    def __init__(self, inputs, outputs, device):
        self._inputs, self._outputs = inputs, outputs
        self._symbols = ancestors([symbol for symbol, _ in outputs], stop_at=inputs)

    def for_shapes(self, shapes):
        return self

    def one_capture(self, arrays):
        values = {
            symbol: array.astype(symbol.data_type.dtype) for symbol, array in zip(self._inputs, arrays, strict=True)
        }
        for symbol in self._symbols:
            if isinstance(symbol, Constant):
                values[symbol] = symbol.values
            elif symbol not in values:
                arguments = [replace_operands(value, values.get) for value in symbol.arguments.values()]
                with np.errstate(all="ignore"):
                    result = _results(symbol.op, arguments)[symbol.part]
                    values[symbol] = np.asarray(result).astype(symbol.data_type.dtype)
        return [values[symbol].astype(dtype) for symbol, dtype in self._outputs]


def _compute(backend, program, count, inputs, parallel_map):
    arrays = [backend.read(each, parallel_map) if isinstance(each, Unread) else each for each in inputs]
    rows = [program.one_capture([array[row] for array in arrays]) for row in range(count)]
    return [np.ascontiguousarray(np.stack(column)) for column in zip(*rows, strict=True)]


@pytest.fixture(autouse=True)
def on_references(monkeypatch):
    """A test module imports this to use it."""
    use_references(monkeypatch)


def use_references(monkeypatch):
    monkeypatch.setattr(compiled_graph, "Program", ReferenceProgram)
    monkeypatch.setattr(CPUBackend, "compute", _compute)
