"""`Ops` that compute at once: each call is a graph of one op, compiled the first time it is seen."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

from gtpipe.errors import ArgumentError
from gtpipe.sentis.device import Device, DeviceArray
from gtpipe.sentis.enums import BackendType
from gtpipe.sentis.graph.program import Executable, Program
from gtpipe.sentis.graph.tracing import Call, Input, Symbol
from gtpipe.sentis.interface import Ops
from gtpipe.sentis.ops.declaration import Op, replace_operands
from gtpipe.sentis.tensor import TENSOR_CLASSES, Tensor

_REMEMBERED_CALLS = 1024


class EagerOps(Ops):
    """The base of the backends."""

    backend_type: ClassVar[BackendType]

    def __init__(self, device: Device) -> None:
        self._device: Device | None = device
        self._calls: dict[Any, tuple[Executable, type[Tensor]]] = {}
        self._results: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def _apply(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
        device = self._device
        if device is None:
            raise ArgumentError(f"This {type(self).__name__} has been disposed.")
        operands: list[DeviceArray] = []
        inputs: list[Symbol] = []

        def as_input(tensor: Tensor) -> Symbol:
            on_device = tensor._storage().device_type is device.storage.device_type
            operands.append(tensor._array() if on_device else device.upload(tensor.numpy()))
            inputs.append(Input(tensor.data_type, tensor.shape))
            return inputs[-1]

        arguments = {name: replace_operands(value, as_input, Tensor) for name, value in op.bind(args, kwargs).items()}
        call = Call(op, arguments)
        key = op, repr(call.arguments)
        if (known := self._calls.get(key)) is None:
            dtypes = {symbol: symbol.data_type.dtype for symbol in inputs}
            program = Program(dtypes, [(call, call.data_type.dtype)], device)
            if len(self._calls) >= _REMEMBERED_CALLS:
                self._calls.clear()
            executable = program.for_shapes(tuple(symbol.sizes for symbol in inputs))
            known = self._calls[key] = executable, TENSOR_CLASSES[call.data_type]
        executable, tensor_class = known
        out = device.empty(call.sizes, call.data_type.dtype)
        executable.run(1, operands, [out])
        result = tensor_class._over(device.storage._wrap(out), call.sizes)
        result._owned_by_ops = True
        self._results[id(result)] = result
        return result

    def dispose(self) -> None:
        """Dispose every result that was not taken with `take_ownership()`. Their NumPy arrays stay valid."""
        for result in list(self._results.values()):
            if result._owned_by_ops:
                result.dispose()
        self._device = None
        self._calls.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.dispose()
