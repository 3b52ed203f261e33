"""Unity Barracuda's `BurstCPUOps`: float32 and channels-last, on the kernels of Sentis's CPU backend."""

from gtpipe.sentis.barracuda.activations import FusedActivation
from gtpipe.sentis.barracuda.burst import BurstCPUOps
from gtpipe.sentis.barracuda.shape import TensorShape
from gtpipe.sentis.barracuda.tensor import Tensor

__all__ = ["BurstCPUOps", "FusedActivation", "Tensor", "TensorShape"]
