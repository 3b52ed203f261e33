"""`Ops` that compute at once: each call is a graph of one op, compiled the first time it is seen."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self, cast

from gtpipe.errors import ArgumentError
from gtpipe.sentis.device import Device, DeviceArray
from gtpipe.sentis.enums import BackendType
from gtpipe.sentis.graph.program import Executable, Program
from gtpipe.sentis.graph.tracing import Call, Input, RaggedSymbol, Symbol, trace
from gtpipe.sentis.interface import Ops
from gtpipe.sentis.ops.declaration import Op, replace_operands
from gtpipe.sentis.tensor import TENSOR_CLASSES, Tensor

_REMEMBERED_CALLS = 1024


class EagerOps(Ops):
    """The base of the backends."""

    backend_type: ClassVar[BackendType]

    def __init__(self, device: Device) -> None:
        self._device: Device | None = device
        self._calls: dict[Any, Executable] = {}
        self._results: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def _apply(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | list[Tensor]:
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
        traced = trace(op, arguments)
        outputs = (
            traced if isinstance(traced, list) else traced.operands if isinstance(traced, RaggedSymbol) else [traced]
        )
        key = op, repr(cast(Call, outputs[0]).arguments)
        if (executable := self._calls.get(key)) is None:
            dtypes = {symbol: symbol.data_type.dtype for symbol in inputs}
            program = Program(dtypes, [(symbol, symbol.data_type.dtype) for symbol in outputs], device)
            if len(self._calls) >= _REMEMBERED_CALLS:
                self._calls.clear()
            executable = self._calls[key] = program.for_shapes(tuple(symbol.sizes for symbol in inputs))
        arrays = [device.empty(symbol.sizes, symbol.data_type.dtype) for symbol in outputs]
        executable.run(1, operands, arrays)
        if isinstance(traced, RaggedSymbol):
            padded, count = arrays
            return self._result(
                device, traced, padded[(slice(None),) * traced.ragged_axis + (slice(int(count)),)].copy()
            )
        results = [self._result(device, symbol, array) for symbol, array in zip(outputs, arrays, strict=True)]
        return results if isinstance(traced, list) else results[0]

    def _result(self, device: Device, symbol: Symbol, array: DeviceArray) -> Tensor:
        result = TENSOR_CLASSES[symbol.data_type]._over(device.storage._wrap(array), array.shape)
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
