"""Ground truth: the data model, the readers and exporters of each format, and the dataset store."""

from typing import TYPE_CHECKING

from gtpipe._lazy import lazy_names

_NAMES = {
    "dataset": ["Dataset", "Row"],
    "model.element_type": ["ElementType"],
    "model.schema": ["Column", "Schema"],
    "model.tensor": ["Tensor"],
    "model.tensor_builder": ["TensorBuilder"],
}

if TYPE_CHECKING:
    from gtpipe.perception.dataset import Dataset as Dataset
    from gtpipe.perception.dataset import Row as Row
    from gtpipe.perception.model.element_type import ElementType as ElementType
    from gtpipe.perception.model.schema import Column as Column
    from gtpipe.perception.model.schema import Schema as Schema
    from gtpipe.perception.model.tensor import Tensor as Tensor
    from gtpipe.perception.model.tensor_builder import TensorBuilder as TensorBuilder
else:
    __getattr__, __dir__, __all__ = lazy_names(__name__, _NAMES)
