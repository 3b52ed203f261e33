"""What a backend provides to run a graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from gtpipe.sentis.graph.kernel import Buffer, Kernel, MapKernel, OwnKernel
from gtpipe.sentis.ops.declaration import replace_operands
from gtpipe.sentis.storage import HostArray, TensorData

DeviceArray = Any
"""A contiguous NumPy or CuPy array."""

Launcher = Callable[[int, Mapping[Buffer, DeviceArray]], None]
"""Runs one kernel over a batch of that many items."""


class Device(ABC):
    """Memory and kernels of one backend. Safe to use from several threads."""

    name: ClassVar[str]
    storage: ClassVar[type[TensorData]]
    own_kernels: ClassVar[Mapping[str, Callable[..., None]]]
    """By op name. Each takes `out` and the op's arguments; every array has a leading batch axis."""
    arrays: Any
    """The NumPy-like module whose arrays live on this device."""

    @abstractmethod
    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> DeviceArray: ...

    @abstractmethod
    def staging(self, shape: Sequence[int], dtype: np.dtype[Any]) -> HostArray:
        """Host memory that `upload` is fastest from."""

    @abstractmethod
    def upload(self, array: HostArray) -> DeviceArray: ...

    @abstractmethod
    def download(self, array: DeviceArray) -> HostArray: ...

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for the kernels that this thread launched."""

    @abstractmethod
    def compile(self, kernel: MapKernel) -> Launcher: ...

    def launcher(self, kernel: Kernel) -> Launcher:
        return self.compile(kernel) if isinstance(kernel, MapKernel) else self._own_launcher(kernel)

    def _own_launcher(self, kernel: OwnKernel) -> Launcher:
        run = self.own_kernels[kernel.op.name]

        def launch(count: int, arrays: Mapping[Buffer, DeviceArray]) -> None:
            def operand(buffer: Buffer) -> DeviceArray:
                array = arrays[buffer]
                if buffer.shared:
                    array = self.arrays.repeat(array.reshape(1, *buffer.sizes), count, axis=0)
                wide = np.float32 if buffer in kernel.floats else np.int32
                return array.astype(wide, copy=False).reshape(count, *buffer.sizes)

            arguments = [replace_operands(value, operand, Buffer) for value in kernel.arguments.values()]
            run(arrays[kernel.output].reshape(count, *kernel.output.sizes), *arguments)

        return launch
