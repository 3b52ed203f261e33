"""Sentis's enums, with Unity's values."""

from typing import Any

import numpy as np

from gtpipe._enums import NamedEnum


class DataType(NamedEnum):
    """The type of a tensor's elements."""

    FLOAT = 0
    INT = 1

    @property
    def dtype(self) -> np.dtype[Any]:
        """float32 or int32."""
        return np.dtype(np.float32 if self is DataType.FLOAT else np.int32)

    def __str__(self) -> str:
        return self.name.title()


class DeviceType(NamedEnum):
    """Where a tensor's storage lies."""

    GPU = 256
    CPU = 512


class BackendType(NamedEnum):
    """Unity's backends. The three GPU ones run the same CUDA kernels here."""

    GPU_COMPUTE = 256
    GPU_COMMAND_BUFFER = 257
    GPU_PIXEL = 258
    CPU = 512


class DimType(NamedEnum):
    """What is known of a `SymbolicTensorDim`."""

    UNKNOWN = 0
    VALUE = 1
    PARAM = 2


class PadMode(NamedEnum):
    """What `pad` fills a border with."""

    CONSTANT = 0
    REFLECT = 1
    EDGE = 2
    SYMMETRIC = 3


class AllocScope(NamedEnum):
    """Unity's hint of how long a tensor lives. It has no effect here."""

    LAYER_OUTPUT = 0
    INTERNAL_TO_LAYER = 1


class FusableActivation(NamedEnum):
    """The activation that ends `conv`, `conv_transpose` or `dense`."""

    NONE = 0
    RELU = 1


class InterpolationMode(NamedEnum):
    """How `resize` computes a value between pixels."""

    NEAREST = 0
    LINEAR = 1
    CUBIC = 2


class NearestMode(NamedEnum):
    """How nearest-neighbour `resize` rounds a coordinate."""

    ROUND_PREFER_FLOOR = 0
    ROUND_PREFER_CEIL = 1
    FLOOR = 2
    CEIL = 3


class CoordTransformMode(NamedEnum):
    """How `resize` maps an output index to an input coordinate."""

    HALF_PIXEL = 0
    PYTORCH_HALF_PIXEL = 1
    ALIGN_CORNERS = 2
    ASYMMETRIC = 3


class DepthToSpaceMode(NamedEnum):
    """The order in which `depth_to_space` reads channels: ONNX's DCR or CRD."""

    DEPTH_COLUMN_ROW = 0
    COLUMN_ROW_DEPTH = 1


class RoiPoolingMode(NamedEnum):
    """How `roi_align` combines the samples of a cell."""

    AVG = 0
    MAX = 1


class ScatterReductionMode(NamedEnum):
    """How a scatter combines an update with the value that is there."""

    NONE = 0
    ADD = 1
    MUL = 2


class GridSampleMode(NamedEnum):
    """How `grid_sample` computes a value between pixels."""

    BILINEAR = 0
    NEAREST = 1


class GridPaddingMode(NamedEnum):
    """What `grid_sample` reads outside the image."""

    ZEROS = 0
    BORDER = 1
