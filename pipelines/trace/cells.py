# OLD
from typing import Any


def cropped(cells: Any, bounds: Any) -> Any:
    return cells.cropped(bounds)
