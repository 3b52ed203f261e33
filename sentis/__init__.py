"""Unity Sentis's tensors and operations, on numba and CuPy."""

from gtpipe.sentis.allocator import TensorCachingAllocator
from gtpipe.sentis.backends import CPUOps, GPUCommandBufferOps, GPUComputeOps, GPUPixelOps, create_ops
from gtpipe.sentis.enums import (
    AllocScope,
    BackendType,
    CoordTransformMode,
    DataType,
    DepthToSpaceMode,
    DeviceType,
    DimType,
    FusableActivation,
    GridPaddingMode,
    GridSampleMode,
    InterpolationMode,
    NearestMode,
    PadMode,
    RoiPoolingMode,
    ScatterReductionMode,
)
from gtpipe.sentis.fusing import fused
from gtpipe.sentis.gpu.storage import ComputeTensorData, TextureTensorData
from gtpipe.sentis.interface import Ops
from gtpipe.sentis.ops.random import Random
from gtpipe.sentis.shape import TensorShape
from gtpipe.sentis.storage import ArrayTensorData, BurstTensorData, TensorData
from gtpipe.sentis.symbolic import SymbolicTensorDim, SymbolicTensorShape
from gtpipe.sentis.tensor import Tensor, TensorFloat, TensorInt

__all__ = [
    "AllocScope",
    "ArrayTensorData",
    "BackendType",
    "BurstTensorData",
    "CPUOps",
    "ComputeTensorData",
    "CoordTransformMode",
    "DataType",
    "DepthToSpaceMode",
    "DeviceType",
    "DimType",
    "FusableActivation",
    "GPUCommandBufferOps",
    "GPUComputeOps",
    "GPUPixelOps",
    "GridPaddingMode",
    "GridSampleMode",
    "InterpolationMode",
    "NearestMode",
    "Ops",
    "PadMode",
    "Random",
    "RoiPoolingMode",
    "ScatterReductionMode",
    "SymbolicTensorDim",
    "SymbolicTensorShape",
    "Tensor",
    "TensorCachingAllocator",
    "TensorData",
    "TensorFloat",
    "TensorInt",
    "TensorShape",
    "TextureTensorData",
    "create_ops",
    "fused",
]
