"""The registry of steps, and making a step from its table in a pipeline.

To add a step, write a `BuiltInStep` (see `declaration.py`), or a `Geometric` if it moves pixels. If it is in a new
file, give that file a line in `FAMILIES`.
"""

import importlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from gtpipe._arguments import coerce
from gtpipe.errors import PipelineError, suggest
from gtpipe.perception.model.schema import match_name
from gtpipe.pipelines.steps.choice import ListOfSteps, OneOf
from gtpipe.pipelines.steps.custom.function import FunctionStep, import_function
from gtpipe.pipelines.steps.custom.numpy_step import NumpyStep
from gtpipe.pipelines.steps.custom.op import OpStep
from gtpipe.pipelines.steps.custom.tensor_step import spelt
from gtpipe.pipelines.steps.custom.traced import TracedStep
from gtpipe.pipelines.steps.declaration import STEPS, Step, blaming_step
from gtpipe.sentis.ops import OPS

__all__ = ["FAMILIES", "STEPS", "FunctionStep", "make_step", "step_name", "step_of"]

FAMILIES = {
    "resize": "Resizing and padding",
    "crops": "Cropping",
    "affine": "Flips and rotations",
    "cameras": "Lenses and levelling",
    "photometric": "Photometric augmentation",
    "optics": "Fog, focus and motion",
    "compression": "Compression",
    "erasing": "Erasing",
    "choice": "Choosing at random",
    "composites": "Composites of several images",
    "filters": "Filtering",
    "labels": "Classes",
    "masks": "Masks and boxes",
    "keypoints": "Keypoints",
    "depth": "Depth, points and normals",
    "motion": "Motion",
    "poses": "3D boxes and axes",
    "values": "Values, types and colours",
    "models": "Running a model",
    "detections": "Decoding a detector's outputs",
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
    """The step that `use` names, with these settings. A file is looked for from `folder`."""
    if isinstance(use, type) and issubclass(use, Step):
        use = use.name
    if callable(use):
        return _function_step(use, table)
    if not isinstance(use, str):
        raise PipelineError(f"'use' must be the name of a step, not {use!r:.80}.")
    if ":" in use:
        return _function_step(import_function(use, folder), table)
    name = step_name(use)
    if name == OneOf.name:  # its alternatives' files are looked for from the same folder
        table = {key: ListOfSteps(folder).accept(value) or value for key, value in table.items()}
    if name not in STEPS:
        return OpStep(name, table)
    return STEPS[name].from_table(STEPS[name].with_paths_from(folder, table))


def _function_step(function: Callable[..., Any], table: Mapping[str, Any]) -> FunctionStep:
    table = spelt(table, ["numpy"])
    is_numpy = coerce("numpy", table.pop("numpy", False), bool)
    return NumpyStep(function, table) if is_numpy else TracedStep(function, table)


def step_of(table: Mapping[str, Any] | Step, folder: Path, place: str) -> Step:
    """The step that a table describes. An error begins with its `place`, such as "step 2"."""
    if isinstance(table, Step):
        return table.for_new_job()
    use_keys = [key for key in table if str(key).strip().casefold() == "use"]
    use = table[use_keys[0]] if use_keys else None
    with blaming_step(f"{place} ({use})" if isinstance(use, str) else place):
        if len(use_keys) != 1:
            raise PipelineError("It needs one setting 'use', such as use = \"resize\". `gtpipe steps` lists them.")
        return make_step(use, {key: value for key, value in table.items() if key not in use_keys}, folder)
