"""Pickles a function for a worker process, so that it does there what it would do here.

A worker that imported the user's modules would get them as their files have them, without what the program has set or
loaded since, as by `settings.GAIN = 5`. So they are sent as they are now, like the script itself. Libraries are
imported.
"""

import io
import marshal
import sys
import threading
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from gtpipe.pipelines.steps.custom.function import is_installed

_NEVER_COPIED = {"gtpipe", "__main__", "__mp_main__", *sys.stdlib_module_names}
_NAMES_OF_A_MODULE = ("__name__", "__package__", "__file__")
_OF_THE_INTERPRETER = {"__builtins__", "__loader__", "__spec__"}
_registering = threading.Lock()
"""cloudpickle has one list of the modules to copy, for all threads."""


class _Call:
    """Is unpickled as the result of a call, which is made once however often the pickle mentions it."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._call = function, arguments

    def __reduce__(self) -> Any:
        return self._call


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Gives a copied module and its functions one namespace. cloudpickle alone would give them one each."""

    def __init__(self, file: io.BytesIO, copied: list[ModuleType]) -> None:
        super().__init__(file)
        self._copies = {}
        for module in copied:
            names = {name: vars(module)[name] for name in _NAMES_OF_A_MODULE if name in vars(module)}
            self._copies[module] = _Call(_empty_module, names)
            self.globals_ref[id(vars(module))] = _Call(vars, self._copies[module])

    def reducer_override(self, value: object) -> Any:
        if type(value) is ModuleType and value in self._copies:
            state = {name: each for name, each in vars(value).items() if name not in _OF_THE_INTERPRETER}
            return _same, (self._copies[value],), state
        # cloudpickle drops the name of the code's file, which the error of a step gives.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _empty_module(names: dict[str, Any]) -> ModuleType:
    module = ModuleType(names["__name__"])
    vars(module).update(names)
    return module


def _same(module: ModuleType) -> ModuleType:
    """Lets pickle fill a module that an earlier `_Call` has made."""
    return module


def pickled(function: object) -> bytes:
    """Return the pickle of a function, with all that it uses of the user's own modules."""
    content, own = io.BytesIO(), _own_modules()
    with _registering:
        registered = cloudpickle.list_registry_pickle_by_value()
        added = [module for module in own if module.__name__ not in registered]
        try:
            for module in added:
                cloudpickle.register_pickle_by_value(module)
            _Pickler(content, own).dump(function)
        finally:
            for module in added:
                cloudpickle.unregister_pickle_by_value(module)
    return content.getvalue()


def _own_modules() -> list[ModuleType]:
    """Return the imported modules that are neither Python's, ours, nor in a folder of installed packages."""

    def is_own(name: str, module: object) -> bool:
        # A subclass may be lazy, and import something as soon as it is looked at.
        if type(module) is not ModuleType or name.partition(".")[0] in _NEVER_COPIED:
            return False
        file = vars(module).get("__file__")
        is_source = isinstance(file, str) and file.endswith(".py") and vars(module).get("__name__") == name
        return is_source and not is_installed(str(file))

    return [module for name, module in sys.modules.copy().items() if is_own(name, module)]
