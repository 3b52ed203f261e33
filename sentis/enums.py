"""Sentis's enums, with Unity's values."""

from typing import Any

import numpy as np

from gtpipe._enums import NamedEnum


class DataType(NamedEnum):
    FLOAT = 0
    INT = 1

    @property
    def dtype(self) -> np.dtype[Any]:
        """float32 or int32."""
        return np.dtype(np.float32 if self is DataType.FLOAT else np.int32)

    def __str__(self) -> str:
        return self.name.title()


class DeviceType(NamedEnum):
    GPU = 256
    CPU = 512


class BackendType(NamedEnum):
    GPU_COMPUTE = 256
    GPU_COMMAND_BUFFER = 257
    GPU_PIXEL = 258
    CPU = 512


class DimType(NamedEnum):
    UNKNOWN = 0
    VALUE = 1
    PARAM = 2


class PadMode(NamedEnum):
    CONSTANT = 0
    REFLECT = 1
    EDGE = 2
    SYMMETRIC = 3
