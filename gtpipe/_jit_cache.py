"""numba's kernel cache, without the half second that it spends on importing the compiler and SciPy."""

from typing import Any

from numba.core import caching, runtime


class QuickCache(caching.FunctionCache):  # type: ignore[misc]
    """Loading machine code needs only numba's runtime. Compiling imports the rest for itself."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            runtime.rtsys.initialize(context)
            return self._load_overload(signature, context)
        except (AttributeError, OSError):  # those names are private, and a release may change them
            return super().load_overload(signature, context)
