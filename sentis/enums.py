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


class AllocScope(NamedEnum):
    LAYER_OUTPUT = 0
    INTERNAL_TO_LAYER = 1


class FusableActivation(NamedEnum):
    NONE = 0
    RELU = 1


class InterpolationMode(NamedEnum):
    NEAREST = 0
    LINEAR = 1
    CUBIC = 2


class NearestMode(NamedEnum):
    ROUND_PREFER_FLOOR = 0
    ROUND_PREFER_CEIL = 1
    FLOOR = 2
    CEIL = 3


class CoordTransformMode(NamedEnum):
    HALF_PIXEL = 0
    PYTORCH_HALF_PIXEL = 1
    ALIGN_CORNERS = 2
    ASYMMETRIC = 3


class DepthToSpaceMode(NamedEnum):
    DEPTH_COLUMN_ROW = 0
    COLUMN_ROW_DEPTH = 1


class RoiPoolingMode(NamedEnum):
    AVG = 0
    MAX = 1


class ScatterReductionMode(NamedEnum):
    NONE = 0
    ADD = 1
    MUL = 2


class GridSampleMode(NamedEnum):
    BILINEAR = 0
    NEAREST = 1


class GridPaddingMode(NamedEnum):
    ZEROS = 0
    BORDER = 1
