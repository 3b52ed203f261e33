"""A model as fused programs. Most models are one.

Kernels are made for known shapes. Where a shape depends on data, as after NonMaxSuppression, the program ends, and
the next is made for the shapes and values that came out of it.
"""

import functools
from collections.abc import Generator, Mapping
from typing import Any

import numpy as np

from gtpipe.sentis.device import Device, DeviceArray
from gtpipe.sentis.enums import DataType
from gtpipe.sentis.graph.program import Program
from gtpipe.sentis.graph.tracing import Input, TracingOps
from gtpipe.sentis.models.folding import Known
from gtpipe.sentis.models.graph import ModelGraph
from gtpipe.sentis.ops.declaration import Ragged, parts

REMEMBERED_SHAPES = 32

Forms = tuple[tuple[str, np.dtype[Any], tuple[int, ...]], ...]
"""The name, the type and the shape of each of some tensors."""


def forms_of(arrays: Mapping[str, DeviceArray]) -> Forms:
    return tuple((name, array.dtype, array.shape) for name, array in arrays.items())


class Segment:
    """The program for the layers from `start` on, up to the first that depends on a value."""

    def __init__(
        self, graph: ModelGraph, device: Device, constants: Mapping[str, Known], start: int, forms: Forms
    ) -> None:
        self._graph, self._device = graph, device
        inputs = {
            name: Input(DataType.FLOAT if dtype.kind == "f" else DataType.INT, shape) for name, dtype, shape in forms
        }
        tensors: dict[str, Any] = {**constants, **inputs}
        self.start, self.stop = start, graph.trace(TracingOps(), tensors, start)
        self.is_last = self.stop.position == len(graph.layers)
        needed = graph.needed_from(self.stop.position)
        live = {name: tensor for name, tensor in tensors.items() if name in needed}
        # The last one copies even constants and inputs, since the outputs become the user's.
        self._constants = {name: each for name, each in live.items() if isinstance(each, Known) and not self.is_last}
        self._passed = [name for name in live if name in inputs and not self.is_last]
        self._computed = {name: live[name] for name in live if name not in self._constants and name not in self._passed}
        outputs = [(part, part.data_type.dtype) for each in self._computed.values() for part in parts(each)]
        program = Program({symbol: symbol.dtype for symbol in inputs.values()}, outputs, device)
        self.executable = program.for_shapes(tuple(symbol.sizes for symbol in inputs.values()))
        self._following = functools.lru_cache(REMEMBERED_SHAPES)(self._make_following)

    def run(self, arrays: Mapping[str, DeviceArray]) -> Generator[float, None, dict[str, DeviceArray]]:
        """Run all the layers that are left, and return the outputs. After each kernel, yield the share that is done."""
        segment = self
        while True:
            arrays = yield from segment._run_alone(arrays)
            if segment.is_last:
                return arrays
            fetched = {name: self._device.download(arrays.pop(name)) for name in dict.fromkeys(segment.stop.needed)}
            values = tuple(each.tobytes() for each in fetched.values())
            segment = segment._following(forms_of(arrays), forms_of(fetched), values)

    def _make_following(self, forms: Forms, fetched: Forms, values: tuple[bytes, ...]) -> "Segment":
        known = {
            name: Known(np.frombuffer(data, dtype).reshape(shape))
            for (name, dtype, shape), data in zip(fetched, values, strict=True)
        }
        return Segment(self._graph, self._device, self._constants | known, self.stop.position, forms)

    def _run_alone(self, arrays: Mapping[str, DeviceArray]) -> Generator[float, None, dict[str, DeviceArray]]:
        outputs, kernels = self.executable.allocate(1), len(self.executable.schedule.kernels)
        for done, _ in enumerate(self.executable.run_in_steps(1, list(arrays.values()), outputs), start=1):
            layers = self.start + (self.stop.position - self.start) * done / kernels
            yield layers / max(len(self._graph.layers), 1)
        results, items = {name: arrays[name] for name in self._passed}, (array[0, ...] for array in outputs)
        for name, tensor in self._computed.items():
            results[name] = next(items)
            if isinstance(tensor, Ragged):
                kept = slice(int(self._device.download(next(items))))
                results[name] = results[name][(*[slice(None)] * tensor.axis, kept)].copy()
        return results
