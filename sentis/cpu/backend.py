"""The CPU as a `Device`: numba kernels that run without the GIL."""

import functools
import itertools
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from gtpipe.errors import BackendError
from gtpipe.sentis.cpu.memory import MemoryPool, address_of
from gtpipe.sentis.cpu.printer import NumbaPrinter
from gtpipe.sentis.cpu.regions import regions
from gtpipe.sentis.cpu.threads import SharedKernel
from gtpipe.sentis.device import Device, Launcher
from gtpipe.sentis.graph.kernel import Buffer, MapKernel
from gtpipe.sentis.storage import ArrayTensorData, HostArray

_BORDER_COST = 64
_LINES_OF_A_COPY = 64


class CPUDevice(Device):
    """Runs kernels on the CPU, and splits a large one over up to `threads` threads."""

    name = "cpu"
    storage = ArrayTensorData
    arrays = np

    def __init__(self, threads: int = 1) -> None:
        self.threads = threads
        self._memory = MemoryPool()

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> HostArray:
        try:
            return self._memory.empty(shape, dtype)
        except MemoryError:
            raise BackendError(f"There is no memory left for a tensor of {tuple(shape)}.") from None

    def upload(self, array: HostArray) -> HostArray:
        return array

    def download(self, array: HostArray) -> HostArray:
        return array

    def own_kernel(self, name: str) -> Callable[..., None]:
        from gtpipe.sentis.cpu import lines, products, selection  # which load numba

        return (lines.KERNELS | products.KERNELS | selection.KERNELS)[name]

    def compile(self, kernel: MapKernel) -> Launcher:
        launchers = [self._compile_region(*region) for region in regions(kernel)]

        def launch(count: int, arrays: Mapping[Buffer, HostArray]) -> None:
            for launcher in launchers:
                launcher(count, arrays)

        return launch if len(launchers) > 1 else launchers[0]

    def _compile_region(self, kernel: MapKernel, start: int, stop: int) -> Launcher:
        """Compile a kernel whose innermost loop covers start:stop."""
        printer = NumbaPrinter(kernel)
        function = compile_source(printer.source)
        buffers, parameters = list(printer.buffers), printer.parameter_words()
        # In elements of a plain copy. The few columns of a border do not vectorise, and each row misses the cache.
        columns = stop - start if stop - start == kernel.loops[-1].extent else max(stop - start, _BORDER_COST)
        weight = 1 + printer.source.count("\n") // _LINES_OF_A_COPY
        work = kernel.output.length // kernel.loops[-1].extent * columns * weight
        (_, first), *inner_ranges = [*((0, loop.extent) for loop in kernel.loops[:-1]), (start, stop)]
        inner_bounds = list(itertools.chain(*inner_ranges))
        inner = [high - low for low, high in inner_ranges]

        @functools.lru_cache(16)
        def split_loop(count: int) -> tuple[int, int]:
            """Return the depth and extent of the outermost loop that divides about evenly among the threads."""
            extents = [count * first, *inner]
            extent = next((extent for extent in extents if extent >= 8 * self.threads), max(extents))
            return extents.index(extent) + 1, extent

        def launch(count: int, arrays: Mapping[Buffer, HostArray]) -> None:
            addresses = [address_of(arrays[buffer]) for buffer in buffers]
            words = np.array([0, count * first, *inner_bounds, *addresses, *parameters], np.int64)
            depth, extent = split_loop(count)
            function(self.threads, extent, count * work, depth, words)

        return launch


@functools.cache
def compile_source(source: str) -> SharedKernel:
    """Run generated source as a module, and return its function `kernel`."""
    name = f"gtpipe_kernel_{xxhash.xxh3_128_hexdigest(source.encode())}"
    module = types.ModuleType(name)
    exec(compile(source, f"<{name}>", "exec"), vars(module))
    sys.modules[name] = module  # where numba looks for it when it loads the kernel
    return SharedKernel(module.kernel, "int64, int64[::1]")
