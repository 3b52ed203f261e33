"""Objects as they are scored, whether they are true or predicted."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from gtpipe.perception.model.element_type import Array

BOXES, MASKS, KEYPOINTS, SEMANTIC, DEPTH = "boxes", "masks", "keypoints", "semantic", "depth"
"""The tasks."""


@dataclass(frozen=True)
class Instances:
    """Aligned arrays with a row for each object. Those that do not apply are None."""

    captures: Array
    """The place of each object's capture among those that are scored."""
    classes: Array
    """Places among the truth's classes."""
    boxes: Array
    """(N, 4): x, y, width and height, in pixels."""
    areas: Array
    scores: Array | None = None
    ids: Array | None = None
    """Instance ids, or NO_ID."""
    is_crowd: Array | None = None
    masks: Array | None = None
    """COCO's RLE, as dicts."""
    keypoints: Array | None = None
    """(N, joints, 3): x, y and the state."""

    def __len__(self) -> int:
        return len(self.captures)

    def take(self, which: Array) -> Self:
        return dataclasses.replace(self, **{name: each[which] for name, each in vars(self).items() if each is not None})

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Put at least one part end to end."""
        held = (name for name, each in vars(parts[0]).items() if each is not None)
        return cls(**{name: np.concatenate([getattr(part, name) for part in parts]) for name in held})


class Predictions(NamedTuple):
    """Predicted objects as a file or a column states them."""

    place: str
    """Where they come from, for messages."""
    rows: Array
    """The row of the truth that each is for."""
    numbers: Array
    """Of their classes."""
    scores: Array | None
    boxes: Array
    """NaN where only a mask or keypoints are given."""
    first_class: int
    """The number from which the format counts classes."""
    named: Array
    """The rows of the truth that the model is known to have seen."""
    is_complete: bool = False
    """Whether it saw no others."""
    names: Mapping[int, str] | None = None
    """The classes by their numbers, if the format says."""
    are_fractions: bool = False
    """Whether boxes and keypoints are in fractions of the frame's sides."""
    masks: Callable[[int, tuple[int, int]], dict[str, Any]] | None = None
    """Gives a prediction's mask in a frame of that height and width, as COCO's RLE. Raises Damage."""
    keypoints: Array | None = None
    """(N, joints, 2)"""
