"""From Unity Perception ground truth to training tensors, with labels that stay right."""

import importlib
from typing import TYPE_CHECKING, Any

from gtpipe._version import __version__
from gtpipe.errors import GtpipeError, GtpipeWarning

if TYPE_CHECKING:
    from gtpipe.perception.dataset import open
    from gtpipe.pipelines.inspect.report import report
    from gtpipe.pipelines.inspect.validation import validate
    from gtpipe.pipelines.loader.batches import batches
    from gtpipe.pipelines.writing.api import convert, process, write

__all__ = [
    "GtpipeError",
    "GtpipeWarning",
    "__version__",
    "batches",
    "convert",
    "open",
    "process",
    "report",
    "validate",
    "write",
]

# Loaded on first use, so that `gtpipe --help` does not wait for NumPy and Arrow.
_HOMES = {
    "batches": "pipelines.loader.batches",
    "convert": "pipelines.writing.api",
    "open": "perception.dataset",
    "process": "pipelines.writing.api",
    "report": "pipelines.inspect.report",
    "validate": "pipelines.inspect.validation",
    "write": "pipelines.writing.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gtpipe' has no attribute '{name}'")
    return getattr(importlib.import_module(f"gtpipe.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
