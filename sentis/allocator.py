"""The allocator that owns the results of an `Ops`, and pools their storage for reuse."""

import math
import weakref
from collections.abc import Iterable

from gtpipe.errors import ArgumentError
from gtpipe.sentis.enums import AllocScope, DataType, DeviceType
from gtpipe.sentis.shape import TensorShape
from gtpipe.sentis.storage import Disposable, TensorData
from gtpipe.sentis.tensor import TENSOR_CLASSES, Tensor

_BUFFERS_KEPT = 64


class TensorCachingAllocator(Disposable):
    """Hands out tensors, and reuses the storage of disposed ones.

    It does not keep its tensors alive, and never reuses memory that a NumPy, CuPy or PyTorch array shares.
    """

    # Threads need no lock: each step on these containers is atomic, and whoever pops a buffer has it.
    def __init__(self) -> None:
        self._tensors: set[weakref.ref[Tensor]] = set()
        self._free: dict[TensorData, int] = {}
        """Each free buffer's capacity, oldest first."""

    def alloc(
        self,
        shape: Iterable[int],
        data_type: DataType | str,
        device_type: DeviceType | str | TensorData | None = None,
        scope: AllocScope | str = AllocScope.LAYER_OUTPUT,
        *,
        buffer: TensorData | None = None,
    ) -> Tensor:
        """Make a tensor over `buffer`, or over the smallest free buffer on the device that is large enough.

        The buffer is not cleared. If none fits, the tensor has no storage until it is pinned.
        """
        AllocScope(scope)  # only checked
        shape = TensorShape(shape)
        tensor = TENSOR_CLASSES[DataType(data_type)]._over(None, tuple(shape))
        if (device_type is None) == (buffer is None):
            raise ArgumentError("alloc takes either a device type or a buffer.")
        if isinstance(device_type, TensorData):  # Unity's overload has the buffer in this place
            buffer = device_type
        if buffer is None:
            tensor._hold(self._take(shape.length, math.inf, DeviceType(device_type)))
        else:
            tensor.attach_to_device(buffer)
        self._adopt(tensor)
        return tensor

    def release(self, tensor: Tensor, called_from_tensor_dispose: bool = False) -> None:
        """Dispose one of this allocator's tensors. Its buffer is pooled once no tensor has it."""
        self._forget(tensor)
        tensor._disposed = True
        self._pool(tensor._hold(None))

    def move_to_device(
        self,
        x: Tensor,
        new_buffer: TensorData | None,
        old_buffer: TensorData | None,
        dispose_detached_buffer_hint: bool,
    ) -> None:
        """Give `x` the new buffer. If no tensor has the old one, it is freed with the hint, and else pooled."""
        if new_buffer is not None:
            x._require_room(new_buffer)
        x._hold(new_buffer)
        if not dispose_detached_buffer_hint:
            self._pool(old_buffer)
        elif old_buffer is not None and not old_buffer._holders:
            old_buffer.dispose()

    def waive_ownership(self, x: Tensor) -> None:
        """Leave `x` and its buffer to the caller. This allocator's other tensors over that buffer lose it."""
        self._forget(x)
        for other in x._data._tensors() if x._data is not None else ():
            if other._allocator is self:
                other._hold(None)

    def reset(self, keep_cached_memory: bool) -> None:
        """Dispose every tensor of this allocator, and keep or free the pool."""
        for ref in self._tensors.copy():
            if (tensor := ref()) is not None:
                self.release(tensor)
        if not keep_cached_memory:
            for buffer in self._free.copy():
                self._free_buffer(buffer)

    def dispose(self) -> None:
        """Dispose every tensor of this allocator, and free the pool."""
        self.reset(False)

    def post_layer_cleanup(self) -> None:
        """Does nothing, as in Unity."""

    def _adopt(self, tensor: Tensor) -> None:
        """Become the owner of `tensor`."""
        tensor._allocator = self
        self._tensors.add(weakref.ref(tensor, self._tensors.discard))

    def _forget(self, tensor: Tensor) -> None:
        if tensor._allocator not in (self, None):
            raise ArgumentError(f"{tensor!r} belongs to another allocator.")
        tensor._allocator = None
        self._tensors.discard(weakref.ref(tensor))

    def _pool(self, buffer: TensorData | None) -> None:
        """Keep a buffer for reuse if nothing uses it. A full pool frees its oldest."""
        if buffer is not None and _is_idle(buffer):
            self._free[buffer] = buffer._memory.size
            if len(self._free) > _BUFFERS_KEPT:
                self._free_buffer(next(iter(self._free.copy()), buffer))

    def _free_buffer(self, buffer: TensorData) -> None:
        if self._free.pop(buffer, None) is not None and not buffer._holders:
            buffer.dispose()

    def _take(self, least: int, most: float, device_type: DeviceType) -> TensorData | None:
        """Take the smallest free buffer whose capacity lies between the bounds out of the pool."""
        free = self._free.copy()
        for buffer in sorted(free, key=free.__getitem__):
            fits = least <= free[buffer] <= most and buffer.device_type is device_type
            # Whoever kept a reference to the buffer may have used it since it was pooled.
            if fits and self._free.pop(buffer, None) is not None and _is_idle(buffer):
                buffer._mirror = None
                return buffer
        return None


def _is_idle(buffer: TensorData) -> bool:
    """Whether a buffer has memory that no tensor and no outside array uses."""
    return not buffer._holders and not buffer._is_exposed() and buffer._memory is not None
