"""What ground truth is: tensors, the columns that give them meaning, and datasets of captures."""

from gtpipe.perception.dataset import Dataset
from gtpipe.perception.element_type import ElementType
from gtpipe.perception.schema import Column, Schema
from gtpipe.perception.tensor import Tensor
from gtpipe.perception.tensor_builder import TensorBuilder

__all__ = ["Column", "Dataset", "ElementType", "Schema", "Tensor", "TensorBuilder"]
