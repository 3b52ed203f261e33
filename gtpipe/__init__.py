"""From Unity Perception ground truth to training tensors, with labels that stay right."""

import importlib
from typing import TYPE_CHECKING, Any

from gtpipe._version import __version__
from gtpipe.errors import (
    ArgumentError,
    ArgumentTypeError,
    BackendError,
    ClusterError,
    DataError,
    DestinationExistsError,
    GtpipeError,
    GtpipeWarning,
    MissingPathError,
    OutOfRangeError,
    PipelineError,
    StorageError,
    UnknownColumnError,
    UsageError,
)

if TYPE_CHECKING:
    from gtpipe.perception.dataset import Dataset, open
    from gtpipe.pipelines.inspect.info import info
    from gtpipe.pipelines.inspect.preview import preview
    from gtpipe.pipelines.inspect.report import report
    from gtpipe.pipelines.inspect.validation import validate
    from gtpipe.pipelines.loader.batches import batches
    from gtpipe.pipelines.writing.api import convert, process, write
    from gtpipe.pipelines.writing.result import Result

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "BackendError",
    "ClusterError",
    "DataError",
    "Dataset",
    "DestinationExistsError",
    "GtpipeError",
    "GtpipeWarning",
    "MissingPathError",
    "OutOfRangeError",
    "PipelineError",
    "Result",
    "StorageError",
    "UnknownColumnError",
    "UsageError",
    "__version__",
    "batches",
    "convert",
    "info",
    "open",
    "preview",
    "process",
    "report",
    "validate",
    "write",
]

# Loaded on first use, so that `gtpipe --help` does not wait for NumPy and Arrow.
_MODULES = {
    "Dataset": "perception.dataset",
    "Result": "pipelines.writing.result",
    "batches": "pipelines.loader.batches",
    "convert": "pipelines.writing.api",
    "info": "pipelines.inspect.info",
    "open": "perception.dataset",
    "preview": "pipelines.inspect.preview",
    "process": "pipelines.writing.api",
    "report": "pipelines.inspect.report",
    "validate": "pipelines.inspect.validation",
    "write": "pipelines.writing.api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'gtpipe' has no attribute '{name}'")
    return getattr(importlib.import_module(f"gtpipe.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
