"""Ground truth: the data model, the readers and exporters of each format, and the dataset store."""

from gtpipe.perception.dataset import Dataset
from gtpipe.perception.model.element_type import ElementType
from gtpipe.perception.model.schema import Column, Schema
from gtpipe.perception.model.tensor import Tensor
from gtpipe.perception.model.tensor_builder import TensorBuilder

__all__ = ["Column", "Dataset", "ElementType", "Schema", "Tensor", "TensorBuilder"]
