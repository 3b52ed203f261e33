"""What the steps that made a dataset did on purpose, so that it is not taken for a fault."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.provenance import PASTING_STEPS, drawn_runs, recorded_steps
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.steps import STEPS
from gtpipe.pipelines.steps.geometric import Geometric

# Any other geometric step, such as a new one, is taken to scale and to rotate.
_KEEPING_PIXELS = {"crop", "center_crop", "random_crop", "pad", "flip", "random_flip", "rotate90"}
_ONLY_SCALING = {"resize", "letterbox", "crop_objects", "random_resized_crop"}
_DEGRADING = {"gaussian_blur", "noise", "jpeg", "motion_blur", "fog", "defocus", "random_erasing"}
_KEEPING_OBJECTS = {
    *_DEGRADING - {"random_erasing"},
    *("color_jitter", "depth_noise", "gamma", "grayscale", "normalize", "colorize"),
    *("planar_depth", "range", "points", "disparity", "normals", "normals_from_depth", "axes", "project_boxes3d"),
    *("filter_frames", "drop", "classes", "one_of"),
}
# Gaussian noise exceeds this many standard deviations in 6 of 100,000 pixels.
_DEVIATIONS = 4


class AppliedSteps:
    """The steps in a source's provenance. In a merged dataset, what was done to one part is allowed for in all."""

    def __init__(self, provenance: Sequence[Mapping[str, Any]]) -> None:
        self._steps = recorded_steps(provenance)
        names = {str(step.get("use")) for step in self._steps}
        self.is_merged = any("merged" in record for record in provenance)
        """Whether the label tables may be those of several runs together, and not each labeler's own."""
        self.drawn_runs = drawn_runs(provenance)
        self.is_processed = bool(names - _KEEPING_OBJECTS)
        """Whether objects may have been moved or removed."""
        self.removes_objects = "filter_objects" in names or any(s.get("drop") or s.get("alone") for s in self._steps)
        self.names_may_differ = any(step.get("rename") and step.get("columns") for step in self._steps)
        """Whether classes were renamed in only some of the columns."""
        scaling = {name for name in (names & STEPS.keys()) - _KEEPING_PIXELS if issubclass(STEPS[name], Geometric)}
        self.is_scaled = bool(scaling)
        self.is_rotated = bool(scaling - _ONLY_SCALING)
        """Whether 2D boxes may be those around rotated boxes."""
        self.adds_edges = bool(names & {"random_erasing", *PASTING_STEPS})
        """Whether a mask may have outlines that were not rendered."""
        self.has_row_per_object = "crop_objects" in names
        self.has_depth_noise = "depth_noise" in names
        self.is_degraded = bool(names & _DEGRADING or names - STEPS.keys() - _KEEPING_OBJECTS)
        """Whether an image may have lost its edges."""
        self._left: set[str] = set()
        self._recomputed: set[str] = set()
        for step in self._steps:
            self._follow(step)

    def set_apart(self, column: Column) -> bool:
        """Whether a step left a column behind or gave it other values, so that it need not agree with the others."""
        names = {column.name, column.derived_from}
        is_recomputed = column.is_tensor and column.kind not in kinds.IMAGES and names & self._recomputed
        return bool(column.superseded_by or names & self._left or is_recomputed)

    def depth_error(self, distances: Array) -> Array:
        """How far `depth_noise` may have moved points at these distances."""
        error = np.zeros_like(distances)
        for step in self._steps:
            std, power = step.get("std"), step.get("power")
            if step.get("use") == "depth_noise" and isinstance(std, int | float) and isinstance(power, int | float):
                error += _DEVIATIONS * std * np.abs(distances) ** power
        return error

    def _follow(self, step: Mapping[str, Any]) -> None:
        """Note the columns that a step left behind or gave other values, under their later names too."""
        name = str(step.get("use"))
        self._left.update(_names([step.get("leave")]))
        if name == "rename":
            for marked in (self._left, self._recomputed):
                marked.update(_names([step.get("output")]) if str(step.get("input")) in marked else ())
        elif name == "cast" or name not in STEPS:
            self._recomputed.update(_names([step["output"]] if "output" in step else step.values()))


def _names(settings: Iterable[Any]) -> Iterator[str]:
    """The strings among these settings, each of which may be a list."""
    return (name for each in settings for name in (each if type(each) is list else [each]) if type(name) is str)
