"""From Unity Perception ground truth to training tensors, with labels that stay right."""

import os
from typing import TYPE_CHECKING

from gtpipe import errors
from gtpipe._lazy import lazy_names

# Python finds a clone before the installed package when it starts there. On Windows, git usually checks out the links
# to the top-level folders as text files.
if os.path.isfile(os.path.join(__path__[0], "sentis")):  # noqa: PTH113, PTH118 - pathlib is slow to import
    __path__.append(os.path.dirname(__path__[0]))  # noqa: PTH120

_NAMES = {
    "_version": ["__version__"],
    "errors": [name for name in dir(errors) if name.endswith(("Error", "Warning"))],
    "perception.dataset": ["Dataset", "open"],
    "pipelines.inspect.evaluation.api": ["evaluate"],
    "pipelines.inspect.info": ["info"],
    "pipelines.inspect.preview": ["preview"],
    "pipelines.inspect.report": ["report"],
    "pipelines.inspect.validation": ["validate"],
    "pipelines.loader.batches": ["batches"],
    "pipelines.writing.api": ["convert", "process", "write"],
    "pipelines.writing.writer": ["Result"],
}

if TYPE_CHECKING:
    from gtpipe import steps as steps
    from gtpipe._version import __version__ as __version__
    from gtpipe.errors import *  # noqa: F403
    from gtpipe.perception.dataset import Dataset as Dataset
    from gtpipe.perception.dataset import open as open
    from gtpipe.pipelines.inspect.evaluation.api import evaluate as evaluate
    from gtpipe.pipelines.inspect.info import info as info
    from gtpipe.pipelines.inspect.preview import preview as preview
    from gtpipe.pipelines.inspect.report import report as report
    from gtpipe.pipelines.inspect.validation import validate as validate
    from gtpipe.pipelines.loader.batches import batches as batches
    from gtpipe.pipelines.writing.api import convert as convert
    from gtpipe.pipelines.writing.api import process as process
    from gtpipe.pipelines.writing.api import write as write
    from gtpipe.pipelines.writing.writer import Result as Result
else:
    __getattr__, __dir__, __all__ = lazy_names(__name__, _NAMES, submodules=["steps"])
