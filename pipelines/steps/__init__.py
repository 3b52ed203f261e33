"""The registry of steps, and making a step from its table in a pipeline.

To add a step, write a `BuiltInStep` (see `declaration.py`), or a `Geometric` if it moves pixels. If it is in a new
file, give that file a line in `FAMILIES`.
"""

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gtpipe.errors import PipelineError, suggest
from gtpipe.perception.model.schema import match_name
from gtpipe.pipelines.steps.custom.function import FunctionStep, import_function
from gtpipe.pipelines.steps.custom.op import OpStep
from gtpipe.pipelines.steps.declaration import STEPS, Step
from gtpipe.sentis.ops import OPS

__all__ = ["FAMILIES", "STEPS", "FunctionStep", "make_step", "step_name"]

FAMILIES = {
    "resize": "Resizing and padding",
    "crops": "Cropping",
    "affine": "Flips and rotations",
    "photometric": "Photometric augmentation",
    "filters": "Filtering",
    "labels": "Classes",
    "masks": "Masks and boxes",
    "keypoints": "Keypoints",
    "depth": "Depth, points and normals",
    "poses": "3D boxes and axes",
    "values": "Values, types and colours",
    "columns": "Columns",
}
"""Each module that declares steps, with its heading in the manual. Importing it adds its steps to `STEPS`."""

for _family in FAMILIES:
    importlib.import_module(f"{__name__}.{_family}")


def step_name(typed: str) -> str:
    """The built-in step or the `ops.<name>` that was meant."""
    names = [*STEPS, *(f"ops.{name}" for name in OPS)]
    if name := match_name(typed, names) or match_name(f"{typed}_", names):
        return name
    if typed.strip().casefold() in OPS:
        raise PipelineError(f"There is no step '{typed}'. Did you mean 'ops.{typed.strip().casefold()}'?")
    hint = suggest(typed, names)
    raise PipelineError(f"There is no step '{typed}'. {hint if hint.endswith('?') else '`gtpipe steps` lists them.'}")


def make_step(use: Any, table: Mapping[str, Any], folder: Path) -> Step:
    """The step that `use` names, with these settings. A Python file is looked for from `folder`."""
    if callable(use):
        return FunctionStep(use, table)
    if not isinstance(use, str):
        raise PipelineError(f"'use' must be the name of a step, not {use!r:.80}.")
    if ":" in use:
        return FunctionStep(import_function(use, folder), table)
    name = step_name(use)
    return STEPS[name].from_table(table) if name in STEPS else OpStep(name, table)
