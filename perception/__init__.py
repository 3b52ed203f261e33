"""Ground truth: the data model, the readers and exporters of each format, and the dataset store."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gtpipe.perception.dataset import Dataset
    from gtpipe.perception.model.element_type import ElementType
    from gtpipe.perception.model.schema import Column, Schema
    from gtpipe.perception.model.tensor import Tensor
    from gtpipe.perception.model.tensor_builder import TensorBuilder

__all__ = ["Column", "Dataset", "ElementType", "Schema", "Tensor", "TensorBuilder"]

# Loaded on first use, so that `gtpipe --help` can list the export formats without waiting for NumPy and Arrow.
_MODULES = {
    "Column": "model.schema",
    "Dataset": "dataset",
    "ElementType": "model.element_type",
    "Schema": "model.schema",
    "Tensor": "model.tensor",
    "TensorBuilder": "model.tensor_builder",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
