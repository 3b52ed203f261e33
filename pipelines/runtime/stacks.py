# OLD
from typing import Any

from gtpipe.pipelines.runtime.computed import ComputedColumn, Stack

__all__ = ["Stack", "stacked"]
setattr(Stack, "cells", lambda self: ComputedColumn(self))


def stacked(unread: Any, backend: Any, parallel_map: Any) -> Any:
    return backend.stack(unread, parallel_map)
