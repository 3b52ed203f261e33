"""Handing an array to another library through DLPack."""

from typing import Any

import numpy as np


def export(array: Any, **options: Any) -> Any:
    """Return `array.__dlpack__(**options)`, of a copy if the array is read-only and the caller allows one.

    PyTorch ignores DLPack's read-only flag, and its first write to a mapped file would crash the process.
    """
    if isinstance(array, np.ndarray) and not array.flags.writeable and options.get("copy") is not False:
        array = array.copy()
    return array.__dlpack__(**options)
