"""Unity Sentis's tensors and operations, on numba and CuPy."""

from gtpipe.sentis.cpu.backend import CPUOps
from gtpipe.sentis.enums import BackendType, DataType, DeviceType, DimType, PadMode
from gtpipe.sentis.gpu.backend import GPUPixelOps
from gtpipe.sentis.interface import Ops
from gtpipe.sentis.shape import TensorShape
from gtpipe.sentis.storage import ArrayTensorData
from gtpipe.sentis.symbolic import SymbolicTensorDim, SymbolicTensorShape
from gtpipe.sentis.tensor import TensorFloat, TensorInt

__all__ = [
    "ArrayTensorData",
    "BackendType",
    "CPUOps",
    "DataType",
    "DeviceType",
    "DimType",
    "GPUPixelOps",
    "Ops",
    "PadMode",
    "SymbolicTensorDim",
    "SymbolicTensorShape",
    "TensorFloat",
    "TensorInt",
    "TensorShape",
]
