"""A traced graph, ready to run over batches on one device."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gtpipe._jit import once
from gtpipe.errors import ArgumentError
from gtpipe.sentis.device import Device, DeviceArray
from gtpipe.sentis.graph.fusion import Schedule, fuse
from gtpipe.sentis.graph.kernel import Buffer
from gtpipe.sentis.graph.tracing import Symbol

Shapes = tuple[tuple[int, ...], ...]
Stored = tuple[Symbol, np.dtype[Any]]
"""A symbol and the type of the array that holds it. An output's values must fit that type."""


class Executable:
    """A program's kernels for inputs of known shapes."""

    def __init__(self, schedule: Schedule, device: Device) -> None:
        self.schedule = schedule
        self._device = device
        self._constants = {buffer: device.upload_constant(values) for buffer, values in schedule.constants.items()}
        self._given = [(buffer, buffer.length, buffer.dtype) for buffer in (*schedule.inputs, *schedule.outputs)]
        known = {*schedule.inputs, *schedule.outputs, *schedule.constants}
        last_reader = {buffer: kernel for kernel in schedule.kernels for buffer in kernel.inputs if buffer not in known}
        self._steps = []
        for kernel in schedule.kernels:
            # An input that is new here is an empty tensor, which no kernel fills.
            new = {kernel.output, *kernel.inputs} - known
            known |= new
            finished = {buffer for buffer in kernel.inputs if last_reader.get(buffer) is kernel}
            self._steps.append((new, device.launcher(kernel), finished))

    def allocate(self, count: int) -> list[DeviceArray]:
        """Allocate the outputs of `count` items."""
        return [self._device.empty((count, *buffer.sizes), buffer.dtype) for buffer in self.schedule.outputs]

    def run(
        self,
        count: int,
        inputs: Sequence[DeviceArray],
        outputs: Sequence[DeviceArray],
        kernels: slice = slice(None),
        earlier: dict[Buffer, DeviceArray] | None = None,
    ) -> None:
        """Compute `count` items, each as if it were alone. The arrays hold the items one after another.

        With `kernels`, only those run. `earlier` then holds the arrays that live from one such call to the next.
        """
        arrays = self._constants.copy() if earlier is None else earlier
        for (buffer, length, dtype), array in zip(self._given, (*inputs, *outputs), strict=True):
            # Kernels see only addresses, so this is what keeps them in bounds.
            if array.size != count * length or array.dtype != dtype or not array.flags.c_contiguous:
                raise ArgumentError(
                    f"A kernel needs {count} x {buffer.sizes} contiguous {dtype}, not {array.shape} of {array.dtype}."
                )
            arrays[buffer] = array
        for new, launch, finished in self._steps[kernels] if count else ():
            for buffer in new:
                arrays[buffer] = self._device.empty((count, *buffer.sizes), buffer.dtype)
            launch(count, arrays)
            for buffer in finished:
                del arrays[buffer]

    def run_in_steps(self, count: int, inputs: Sequence[DeviceArray], outputs: Sequence[DeviceArray]) -> Iterator[None]:
        """Do what `run` does, and yield after each kernel."""
        arrays = self._constants.copy()
        for at in range(len(self._steps)):
            self.run(count, inputs, outputs, slice(at, at + 1), arrays)
            yield


class Program:
    """Computes some symbols from others. The graph describes one item; a run adds the batch axis."""

    def __init__(self, inputs: Mapping[Symbol, np.dtype[Any]], outputs: Sequence[Stored], device: Device) -> None:
        def build(shapes: Shapes) -> Executable:
            buffers = {
                symbol: Buffer(shape, dtype) for (symbol, dtype), shape in zip(inputs.items(), shapes, strict=True)
            }
            return Executable(fuse(buffers, outputs), device)

        self._builders = functools.lru_cache(maxsize=64)(lambda shapes: once(lambda: build(shapes)))

    def for_shapes(self, shapes: Shapes) -> Executable:
        """Return the kernels for items whose inputs have these shapes. Raises if the ops do not accept them."""
        return self._builders(shapes)()
