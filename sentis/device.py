"""`Device`: the memory and the kernels that a graph needs to run on the CPU or a GPU."""

import functools
import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from gtpipe.sentis.graph.kernel import Buffer, Kernel, MapKernel
from gtpipe.sentis.storage import HostArray, TensorData

DeviceArray = Any
"""A contiguous NumPy or CuPy array."""

Launcher = Callable[[int, Mapping[Buffer, DeviceArray]], None]
"""Runs one kernel over a batch of that many items."""

# So that a model's weights are on the GPU once, however many shapes it runs on.
_constants: "weakref.WeakValueDictionary[tuple[Device, int], DeviceArray]" = weakref.WeakValueDictionary()


class Device(ABC):
    """The memory and the kernels of one processor. Several threads may use it at once."""

    name: ClassVar[str]
    storage: ClassVar[type[TensorData]]
    threads: int = 1
    """How many host threads one kernel may use."""
    arrays: Any
    """The NumPy-like module whose arrays live on this device."""

    @abstractmethod
    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> DeviceArray:
        """Allocate an array on this device, without clearing it."""

    @abstractmethod
    def upload(self, array: HostArray) -> DeviceArray:
        """Bring a host array to this device."""

    def upload_constant(self, array: HostArray) -> DeviceArray:
        """Upload an array that never changes, unless a copy is still in use. Keep `array` for as long as the copy."""
        key = self, id(array)
        if (uploaded := _constants.get(key)) is None:
            uploaded = _constants[key] = self.upload(array)
        return uploaded

    @abstractmethod
    def download(self, array: DeviceArray) -> HostArray:
        """Bring an array of this device to the host."""

    @abstractmethod
    def own_kernel(self, name: str) -> Callable[..., None]:
        """Return the hand-written kernel of an op, which takes the device, `out` and the op's arguments.

        Every array has a leading batch axis. Its length is 1 for an operand that all items share, such as weights.
        """

    @abstractmethod
    def compile(self, kernel: MapKernel) -> Launcher:
        """Generate and compile the source of a fused kernel."""

    def launcher(self, kernel: Kernel) -> Launcher:
        """Return the function that runs a kernel of either sort."""
        if isinstance(kernel, MapKernel):
            return self.compile(kernel)
        run, output = self.own_kernel(kernel.op.name), kernel.output
        same_for_all = all(buffer.shared for buffer in kernel.inputs)
        plain = list(kernel.arguments.values())
        operands = [
            (at, value, np.dtype(np.float32 if value in kernel.floats else np.int32))
            for at, value in enumerate(plain)
            if isinstance(value, Buffer)
        ]

        def launch(count: int, arrays: Mapping[Buffer, DeviceArray]) -> None:
            arguments = plain.copy()
            for at, buffer, wide in operands:
                array = arrays[buffer].reshape((1 if buffer.shared else count, *buffer.sizes))
                arguments[at] = array if buffer.dtype == wide else array.astype(wide)
            out = arrays[output].reshape(count, *output.sizes)
            if same_for_all:
                run(self, out[:1], *arguments)
                out[1:] = out[:1]
            else:
                run(self, out, *arguments)

        return launch


@functools.lru_cache(1024)
def around_axes(shape: tuple[int, ...], start: int, stop: int | None = None) -> tuple[int, int, int]:
    """Collapse a batch's shape into (outer, length, inner) around an item's axes start:stop, or its axis `start`."""
    start = start + 1 if start >= 0 else start + len(shape)
    stop = start + 1 if stop is None else stop + 1
    return math.prod(shape[:start]), math.prod(shape[start:stop]), math.prod(shape[stop:])


def by_name(*kernels: Callable[..., None]) -> dict[str, Callable[..., None]]:
    """Index hand-written kernels by their names, which are those of their ops."""
    return {kernel.__name__: kernel for kernel in kernels}
