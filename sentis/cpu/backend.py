"""The CPU backend: numba kernels that run without the GIL."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gtpipe.sentis.cpu.compiler import compile_source
from gtpipe.sentis.cpu.memory import MemoryPool, address_of
from gtpipe.sentis.cpu.printer import NumbaPrinter
from gtpipe.sentis.cpu.threads import parts, run_together, threads_for
from gtpipe.sentis.device import Device, Launcher
from gtpipe.sentis.graph.kernel import Buffer, MapKernel
from gtpipe.sentis.storage import ArrayTensorData, HostArray


class CPUDevice(Device):
    """Splits a large kernel over up to `threads` threads."""

    name = "cpu"
    storage = ArrayTensorData
    arrays = np

    def __init__(self, threads: int = 1) -> None:
        self.threads = threads
        self._memory = MemoryPool()

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> HostArray:
        return self._memory.empty(shape, dtype)

    staging = empty

    def upload(self, array: HostArray) -> HostArray:
        return array

    download = upload

    def synchronize(self) -> None:
        """A launch returns when its kernel has ended."""

    def own_kernel(self, name: str) -> Callable[..., None]:
        from gtpipe.sentis.cpu.own_kernels import OWN_KERNELS  # which loads numba

        return OWN_KERNELS[name]

    def compile(self, kernel: MapKernel) -> Launcher:
        printer = NumbaPrinter(kernel)
        function = compile_source(printer.source)
        buffers, parameters = list(printer.buffers), printer.parameter_words()
        length = kernel.output.length
        first, *inner = (loop.extent for loop in kernel.loops)
        inner_bounds = [bound for extent in inner for bound in (0, extent)]

        def launch(count: int, arrays: Mapping[Buffer, HostArray]) -> None:
            addresses = [address_of(arrays[buffer]) for buffer in buffers]
            words = np.array([0, count * first, *inner_bounds, *addresses, *parameters], np.int64)
            if (threads := threads_for(count * length, self.threads)) > 1:
                run_together(function, _shares(words, [count * first, *inner], threads))
            else:
                function(words)

        return launch


def _shares(words: HostArray, extents: Sequence[int], threads: int) -> list[HostArray]:
    """The words of each thread: a part of the outermost loop that divides about evenly."""
    loop = next((at for at, extent in enumerate(extents) if extent >= 8 * threads), int(np.argmax(extents)))
    shares = []
    for bounds in parts(extents[loop], threads):
        shares.append(words.copy())
        shares[-1][2 * loop : 2 * loop + 2] = bounds
    return shares
