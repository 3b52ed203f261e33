"""Unity Sentis's tensors, operations and models, on numba and CuPy."""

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
from gtpipe.sentis.models.loader import ModelLoader
from gtpipe.sentis.models.model import Layer, Model, ModelConstant, TensorInfo
from gtpipe.sentis.models.worker import Worker, WorkerFactory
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
    "Layer",
    "Model",
    "ModelConstant",
    "ModelLoader",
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
    "TensorInfo",
    "TensorInt",
    "TensorShape",
    "TextureTensorData",
    "Worker",
    "WorkerFactory",
    "create_ops",
    "fused",
]
