"""Noticing that a user's function draws random numbers in Python, which tracing would turn into constants."""

import pickle
import random
import sys
from collections.abc import Callable
from types import BuiltinMethodType, FrameType, MethodType
from typing import Any

import numpy as np

_GENERATORS = random.Random, np.random.Generator, np.random.RandomState
_TORCH_DRAWS = {"rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial", "uniform_", "normal_"}


def draws_in_python(call: Callable[[], object]) -> bool:
    """Make the call, and say whether it drew a random number. A generator that it seeds itself does not count."""
    watcher, profiler = _Watcher(), sys.getprofile()
    sys.setprofile(watcher.on_call)
    try:
        call()
    finally:
        # cProfile's hook is an object that only its own method can set again.
        getattr(profiler, "enable", lambda: sys.setprofile(profiler))()
    return watcher.drew or any(pickle.dumps(generator) != state for generator, state in watcher.states.items())


class _Watcher:
    """A profile hook that notices draws. Most are calls of compiled code, and show in their generator's state."""

    def __init__(self) -> None:
        self.drew = False
        self.states: dict[object, bytes] = {}
        self._is_outermost = True
        for shared in (random.random, np.random.random):
            self._watch(shared)

    def on_call(self, frame: FrameType, event: str, called: Any) -> None:
        package, code = str(frame.f_globals.get("__name__")).partition(".")[0], frame.f_code
        if event == "c_call" and called.__name__ in _TORCH_DRAWS:
            self.drew |= "torch" in f"{called.__module__} {type(called.__self__).__module__}"
        elif event == "call" and package == "random":
            # A generator without a seed, NumPy's too, gets one from the system.
            is_unseeded = code.co_name == "seed" and frame.f_locals.get("a") is None
            self.drew |= is_unseeded or code.co_qualname.startswith("SystemRandom")
        elif event == "call" and package not in ("gtpipe", "numpy", *sys.stdlib_module_names):
            # The arguments of inner calls may be generators that the function itself has seeded.
            given = frame.f_locals.values() if self._is_outermost else ()
            self._is_outermost = False
            for value in (*given, *map(frame.f_globals.get, code.co_names)):
                for each in (value, *getattr(value, "__dict__", {}).values()):
                    self._watch(each)

    def _watch(self, value: object) -> None:
        generator = value.__self__ if type(value) in (MethodType, BuiltinMethodType) else value  # type: ignore[attr-defined]
        is_generator = issubclass(type(generator), _GENERATORS) and not isinstance(generator, random.SystemRandom)
        if is_generator and generator not in self.states:
            self.states[generator] = pickle.dumps(generator)
