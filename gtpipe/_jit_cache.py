"""A numba cache that loads kernels without the half second that numba spends on importing its compiler and SciPy."""

from typing import Any

from numba.core import caching, runtime


class QuickCache(caching.FunctionCache):  # type: ignore[misc]
    """Loads machine code after starting only numba's runtime. Compiling imports the rest for itself."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            runtime.rtsys.initialize(context)
            return self._load_overload(signature, context)
        except (AttributeError, OSError):  # those names are private, and a release may change them
            return super().load_overload(signature, context)
