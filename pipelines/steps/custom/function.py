"""What the steps that call a user's function share: finding the function, and reporting its errors."""

import functools
import importlib
import inspect
import multiprocessing.reduction
import pickle
import runpy
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gtpipe.errors import GtpipeError, PipelineError, UsageError, suggest
from gtpipe.pipelines.steps.custom.tensor_step import COMMON_SETTINGS, TensorStep, spelt
from gtpipe.sentis.symbolic import SymbolicTensorDim

_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
_BY_CHANCE = "To change only some captures, put the step in a 'one_of' that has the 'probability'."


class FunctionStep(TensorStep):
    """A step that calls a user's function, with the input columns and the settings that are not its own."""

    def __init__(self, function: Callable[..., Any], table: Mapping[str, Any], settings: Iterable[str] = ()) -> None:
        super().__init__(getattr(function, "__name__", type(function).__name__), spelt(table, COMMON_SETTINGS))
        self.function = function
        self._refuse_unknown_arguments([*COMMON_SETTINGS, "numpy", *settings])

    def fingerprint(self) -> None:
        """A user's function can depend on anything."""

    def _refuse_unknown_arguments(self, settings: Iterable[str]) -> None:
        try:
            parameters = inspect.signature(self.function, follow_wrapped=False).parameters
        except (TypeError, ValueError):  # compiled code, such as OpenCV's
            return
        if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            return
        for key in self._arguments:
            if key not in parameters:
                hint = _BY_CHANCE if key == "probability" else suggest(str(key), [*parameters, *settings])
                raise PipelineError(f"'{key}' is neither a setting of the step nor a parameter of its function. {hint}")

    def __init_subclass__(cls) -> None:
        multiprocessing.reduction.register(cls, _sent_by_value)


def _sent_by_value(step: FunctionStep) -> tuple[Any, ...]:
    """How a step reaches a process that is spawned, such as a DataLoader's worker. Plain pickle refuses lambdas."""
    import cloudpickle

    return pickle.loads, (cloudpickle.dumps(step),)


def is_installed(file: str) -> bool:
    """Whether a Python file belongs to a library, and not to the user."""
    return _holds_libraries(Path(file).absolute().parent)


@functools.cache
def _holds_libraries(folder: Path) -> bool:
    """Whether packages were installed in this folder or one above it, perhaps with `pip install --target`."""
    if folder.name in _LIBRARY_FOLDERS or (str(folder) in sys.path and any(folder.glob("*.dist-info"))):
        return True
    return folder.parent != folder and _holds_libraries(folder.parent)


@contextmanager
def users_code(raised: type[GtpipeError], hint: str = "") -> Iterator[None]:
    """Report an exception as `raised`, with the last line of the user's code that it passed through.

    The `hint` follows an error that a wrong sort of argument may have caused.
    """
    try:
        yield
    except Exception as error:
        frames = [
            (frame.f_code.co_filename, line)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_globals.get("__name__", "").partition(".")[0] not in ("gtpipe", *sys.stdlib_module_names)
        ]
        own = [each for each in frames if not is_installed(each[0])] or frames
        place = "{}, line {}: ".format(*own[-1]) if own else ""
        cause = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
        if isinstance(error, TypeError) and SymbolicTensorDim.__name__ in cause:
            cause += ". A traced tensor's `shape` is symbolic; `sizes` has its lengths as integers."
        elif hint and not isinstance(error, UsageError | AttributeError | NameError | LookupError):
            cause = f"{cause.rstrip().rstrip('.')}. {hint}"
        raise raised(place + cause) from error


def import_function(reference: str, folder: Path) -> Callable[..., Any]:
    """The function that "package.module:name" or "file.py:name" means."""
    where, _, name = (part.strip() for part in reference.rpartition(":"))
    path = folder / where.replace("\\", "/")
    if path.suffix.casefold() == ".py" and not path.is_file():
        raise PipelineError(f"{path} does not exist.")
    with users_code(PipelineError):
        if path.suffix.casefold() == ".py":
            names = runpy.run_path(str(path), run_name=path.stem)
        else:
            names = vars(importlib.import_module(where))
    functions = {key: value for key, value in names.items() if callable(value)}
    if name not in functions:
        raise PipelineError(f"{where} has no function '{name}'. {suggest(name, functions)}")
    function: Callable[..., Any] = functions[name]
    return function
