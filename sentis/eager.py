"""`Ops` that compute at once: each call is a graph of one op, compiled the first time it is seen."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from typing import Any, ClassVar

import numpy as np

from gtpipe.errors import ArgumentError, ArgumentTypeError
from gtpipe.sentis.allocator import TensorCachingAllocator
from gtpipe.sentis.device import Device, DeviceArray
from gtpipe.sentis.enums import BackendType
from gtpipe.sentis.graph.program import Program
from gtpipe.sentis.graph.tracing import Input, RaggedSymbol, Symbol, trace
from gtpipe.sentis.interface import Ops
from gtpipe.sentis.ops.declaration import Op, parts, replace_operands
from gtpipe.sentis.ops.random import fresh_seed
from gtpipe.sentis.storage import Disposable, TensorData
from gtpipe.sentis.tensor import TENSOR_CLASSES, Tensor, TensorInt

_REMEMBERED_CALLS = 4096


class _CompiledCall:
    """An op, checked and compiled for given plain arguments and given types and shapes of tensors."""

    def __init__(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], device: Device) -> None:
        inputs: dict[Symbol, np.dtype[Any]] = {}

        def as_input(tensor: Tensor) -> Symbol:
            symbol = Input(tensor.data_type, tensor.shape)
            inputs[symbol] = tensor._dtype
            return symbol

        args = [replace_operands(value, as_input, Tensor) for value in args]
        kwargs = {name: replace_operands(value, as_input, Tensor) for name, value in kwargs.items()}
        traced = trace(op, op.bind(args, kwargs))
        self.gives_list = isinstance(traced, list)
        self.ragged_axis = traced.ragged_axis if isinstance(traced, RaggedSymbol) else None
        outputs = traced.operands if isinstance(traced, RaggedSymbol) else parts(traced)
        self.results = [(TENSOR_CLASSES[symbol.data_type], symbol.sizes) for symbol in outputs]
        program = Program(inputs, [(symbol, symbol.data_type.dtype) for symbol in outputs], device)
        self.run = program.for_shapes(tuple(symbol.sizes for symbol in inputs)).run


@functools.cache
def _compiled_calls(device: Device) -> dict[Any, _CompiledCall]:
    """Return a device's cache of calls. All its `Ops` share it, so that a short-lived one starts warm."""
    return {}


def _fingerprint(values: Iterable[Any], key: list[Any], tensors: list[Tensor]) -> None:
    """Add to `key` all that checking and compiling depend on, and collect the tensors."""
    for value in values:
        kind = type(value)
        if isinstance(value, Tensor):
            tensors.append(value)
            key += kind, value._sizes
        elif kind is int or kind is bool or value is None or isinstance(value, str | Enum):
            key += kind, value
        elif isinstance(value, float):
            key += kind, value.hex()  # which tells -0.0 from 0.0, and equals itself for NaN
        elif kind is list or kind is tuple or isinstance(value, Sequence):
            key += kind, len(value)
            _fingerprint(value, key, tensors)
        elif isinstance(value, np.generic | np.ndarray) and value.ndim <= 1:
            key += value.dtype, value.shape, value.tobytes()
        else:
            key.append(object())  # equal to nothing, so the call is checked in full


class EagerOps(Ops, Disposable):
    """The base of the `Ops` that compute at once. Several threads may use one."""

    _backend_type: ClassVar[BackendType]

    def __init__(
        self, device: Device, allocator: TensorCachingAllocator | None = None, storage: type[TensorData] | None = None
    ) -> None:
        if not isinstance(allocator, TensorCachingAllocator | None):
            raise ArgumentTypeError(f"'allocator' must be a TensorCachingAllocator or None, not {allocator!r:.80}.")
        self._device = device
        self._storage = storage or device.storage
        self._calls = _compiled_calls(device)
        self._allocator = TensorCachingAllocator() if allocator is None else allocator
        self._disposed = False

    @property
    def backend_type(self) -> BackendType:
        return self._backend_type

    def _apply(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | list[Tensor]:
        if self._disposed:
            raise ArgumentError(f"This {type(self).__name__} has been disposed.")
        if "seed" in op.tensor_parameters:
            args, kwargs = (), op.bind(args, kwargs)
            if kwargs["seed"] is None:  # as a tensor, so that one compiled call serves every fresh seed
                kwargs["seed"] = TensorInt(fresh_seed())
        facts: list[Any] = [op]
        tensors: list[Tensor] = []
        _fingerprint(args, facts, tensors)
        if kwargs:
            facts.append(tuple(kwargs))
            _fingerprint(kwargs.values(), facts, tensors)
        key = tuple(facts)
        if (call := self._calls.get(key)) is None:
            if len(self._calls) >= _REMEMBERED_CALLS:
                self._calls.clear()
            call = self._calls[key] = _CompiledCall(op, args, kwargs, self._device)
        operands = list(map(self._operand, tensors))
        results, arrays = [], []
        for kind, sizes in call.results:
            result, array = self._result(kind, sizes)
            results.append(result)
            arrays.append(array)
        call.run(1, operands, arrays)
        if call.ragged_axis is not None:
            return self._trimmed(*results, axis=call.ragged_axis)
        return results if call.gives_list else results[0]

    def _operand(self, tensor: Tensor) -> DeviceArray:
        """Return a tensor's values as an array on this device."""
        data = tensor._data or tensor._storage()
        if data.device_type is self._storage.device_type:
            memory = data._memory
            if memory is not None and memory.dtype is tensor._dtype and memory.shape == tensor._sizes:
                return memory
            return tensor._values()
        # The tensor stays where it is. Its copy is kept, unless an outside array could change it unseen.
        if (mirror := data._mirror) is None:
            cells = data._cells()
            mirror = self._device.upload(cells) if tensor._on_host() else data.download(len(cells))
            if not data._is_exposed():
                data._mirror = mirror
        return tensor._typed(mirror)

    def _result(self, kind: type[Tensor], sizes: tuple[int, ...]) -> tuple[Tensor, DeviceArray]:
        """Allocate a result, from the allocator's pool if it has a buffer that fits. Return it and its array."""
        allocator, data = self._allocator, None
        if allocator._free:
            # Not a much larger buffer, which a small result would keep for as long as it lives.
            length = math.prod(sizes)
            data = allocator._take(length, 2 * length, self._storage.device_type)
        if data is None:
            array = self._device.empty(sizes, kind._dtype)
            result = kind._over(self._storage._own(array, sizes), sizes)
        else:
            result = kind._over(data, sizes)
            array = self._operand(result)
        allocator._adopt(result)
        return result, array

    def _trimmed(self, padded: Tensor, count: Tensor, *, axis: int) -> Tensor:
        """Copy the first `count` entries of an axis into a new result."""
        sizes, length = padded._sizes, int(count.numpy())
        result, array = self._result(type(padded), (*sizes[:axis], length, *sizes[axis + 1 :]))
        # Row by row, since a plain run is copied much faster than a strided view.
        rows, room, width = math.prod(sizes[:axis]), math.prod(sizes[axis:]), math.prod(result._sizes[axis:])
        for target, source in zip(array.reshape(rows, width), padded._values().reshape(rows, room), strict=True):
            target[...] = source[:width]
        return result

    def dispose(self) -> None:
        """Dispose the allocator, and so every result not taken with `take_ownership()`. Their arrays stay valid."""
        self._disposed = True
        self._allocator.dispose()
