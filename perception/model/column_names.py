"""The names of the columns that readers fill, and that exporters and checks look for."""

from typing import Any

from gtpipe.perception.model import kinds

RGB = kinds.RGB.name
ALPHA = kinds.ALPHA.name
CAMERA = kinds.CAMERA.name
HIERARCHY = kinds.HIERARCHY.name
FILES = kinds.FILES.name
BACKWARD_FLOW = "backward_flow"
"""The flow to the previous step. The column `flow` has that to the next."""
FILE = "file"
"""A photo's path."""
METRICS = "metrics"
EXTRAS = "extras"
CUSTOM_PREFIX = "custom_"
"""Starts the name of a column that holds a custom labeler's image."""


def is_custom_name(name: Any) -> bool:
    """Whether `name`, which may be any JSON value, is that of a custom labeler's image column."""
    return type(name) is str and name.startswith(CUSTOM_PREFIX)
