"""A numba cache that loads kernels without the half second that numba spends on importing its compiler and SciPy."""

from collections.abc import Callable
from typing import Any

from numba.core import caching, runtime


class QuickCache(caching.FunctionCache):  # type: ignore[misc]
    """Loads machine code after starting only numba's runtime. Compiling imports the rest for itself."""

    def __init__(self, function: Callable[..., Any], on_miss: Callable[[], None]) -> None:
        """`on_miss` is called when the cache lacks a kernel, which numba then compiles."""
        super().__init__(function)
        self._on_miss = on_miss

    def load_overload(self, signature: Any, context: Any) -> Any:
        loaded = self._load_quickly(signature, context)
        if loaded is None:
            self._on_miss()
        return loaded

    def _load_quickly(self, signature: Any, context: Any) -> Any:
        try:
            runtime.rtsys.initialize(context)
            return self._load_overload(signature, context)
        except (AttributeError, OSError):  # those names are private, and a release may change them
            return super().load_overload(signature, context)
