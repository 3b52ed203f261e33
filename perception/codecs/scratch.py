"""Reusing large temporary buffers. A fresh one costs a page fault for every 4 KiB that is written."""

import threading

import numpy as np

from gtpipe.perception.model.element_type import Array

_MOST_KEPT = 64 << 20

_thread = threading.local()


def scratch(size: int) -> Array:
    """Return bytes that are this thread's until it asks again."""
    buffer: Array | None = getattr(_thread, "buffer", None)
    if buffer is None or len(buffer) < size:
        buffer = np.empty(size + size // 4, np.uint8)
        _thread.buffer = buffer if size <= _MOST_KEPT else None
    return buffer[:size]
