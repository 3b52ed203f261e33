"""Bringing host arrays to a torch device, through pinned memory and a CUDA stream of their own.

Pinned memory is PyTorch's, which knows of each `non_blocking` copy and reuses no block that one still reads.
"""

import functools
import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from gtpipe.errors import ArgumentError, BackendError
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.loader.epochs import data_loader_worker
from gtpipe.pipelines.runtime.resources import memory_limit

DeviceLike: TypeAlias = torch.device | str | int

# Pinned memory cannot be swapped out, so a user who holds many batches gets ordinary memory beyond this share.
_MOST_PINNED = 1 / 8
_PINNED_FROM_BYTES = 1 << 16
_pinned_sizes: dict[int, int] = {}


def as_device(given: DeviceLike) -> torch.device:
    """Check a user's device. A GPU without a number is the calling thread's."""
    try:
        device = torch.device(given)
    except (RuntimeError, TypeError):
        raise ArgumentError(f"{given!r:.80} is not a torch device. Give one such as 'cuda' or 'cuda:1'.") from None
    if device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        raise BackendError(f"Batches cannot go to '{device}': PyTorch finds no CUDA GPU. Keep them on the CPU.")
    current, count = torch.cuda.current_device(), torch.cuda.device_count()  # which starts CUDA
    if (device.index or 0) >= count:
        raise ArgumentError(f"There is no '{device}': the GPUs here are numbered 0 to {count - 1}.")
    return torch.device("cuda", current if device.index is None else device.index)


def uses_cuda() -> bool:
    """Say whether this process has started CUDA and trains here. Asking never starts it."""
    return bool(torch.cuda.is_initialized()) and not data_loader_worker()


def pinned_array(shape: Sequence[int], dtype: np.dtype[Any]) -> Array | None:
    """Allocate an array in pinned memory. Returns None if it is too small to gain, or too much is pinned already."""
    size = math.prod(shape) * dtype.itemsize
    if not _PINNED_FROM_BYTES <= size <= memory_limit() * _MOST_PINNED - sum(_pinned_sizes.copy().values()):
        return None
    block = _pinned_bytes(size)
    storage = block.untyped_storage()
    _pinned_sizes[id(storage)] = size
    weakref.finalize(storage, _pinned_sizes.pop, id(storage)).atexit = False
    array: Array = block.numpy().view(dtype).reshape(shape)
    return array


def _pinned_bytes(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


def as_tensor(array: Array) -> torch.Tensor:
    """Share an array with torch. A part of a `pinned_array` becomes a view of its block, which torch then tracks."""
    # A plain dataset's arrays are its files, so those are copied.
    tensor = torch.from_numpy(array if array.flags.writeable else array.copy())
    block: Any = array
    while isinstance(block, np.ndarray):
        block = block.base
    if not isinstance(block, torch.Tensor) or not array.flags.writeable:
        return tensor
    storage = block.untyped_storage()
    start = (tensor.data_ptr() - storage.data_ptr()) // array.itemsize
    return tensor.set_(storage, start, tensor.shape, tensor.stride())


def send(array: Array, device: torch.device) -> torch.Tensor:
    """Copy a small array to a device. From pageable memory, a copy would wait for all that the GPU has queued."""
    tensor = as_tensor(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class Upload:
    """Tensors on their way to a device. Copies from the host to a GPU overlap what is computed there."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], device: torch.device) -> None:
        self._device, self._done = device, None
        if device.type == "cuda" and all(each.is_cpu for each in tensors.values()):
            stream = _copy_stream(device.index)
            # With the stream alone, a loader's thread would go back to GPU 0 and start a context there.
            with torch.cuda.device(device), torch.cuda.stream(stream):
                self._tensors = {name: each.to(device, non_blocking=True) for name, each in tensors.items()}
                self._done = stream.record_event()
        else:
            self._tensors = {name: each.to(device) for name, each in tensors.items()}

    def tensors(self, non_blocking: bool = True) -> dict[str, torch.Tensor]:
        """Return the tensors, for use on the calling thread's stream."""
        if self._done is not None:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(self._done)
            for tensor in self._tensors.values():
                tensor.record_stream(stream)
            if not non_blocking:
                self._done.synchronize()
        return self._tensors


@functools.cache
def _copy_stream(index: int) -> torch.cuda.Stream:
    """One for each GPU, since PyTorch reuses a block of its memory only on the stream that allocated it."""
    return torch.cuda.Stream(index)
