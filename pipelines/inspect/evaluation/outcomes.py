"""What scoring gives, whatever the task: a summary, and how the model did on each object."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from gtpipe.errors import DataError
from gtpipe.perception.labels.boxes import NO_ID
from gtpipe.perception.labels.objects import BOX_FIELDS
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.inspect.evaluation.instances import Instances
from gtpipe.pipelines.inspect.evaluation.scope import Scope

CLASS, SIZE = "class", "size"


@dataclass(frozen=True)
class Matches:
    """Predicted objects in the order of falling scores, and the true objects that they met."""

    truth: Instances
    predicted: Instances
    partners: Array
    """For each of COCO's thresholds and each prediction: the place of its object, UNMATCHED or IGNORED."""
    verdicts: Array
    """Each prediction's partner at the chosen IoU. It is IGNORED below the chosen score."""


@dataclass(frozen=True)
class Outcomes:
    """The result of scoring. Its items are the true objects, or for depth the captures."""

    summary: dict[str, Any]
    names: Sequence[str]
    """The truth's classes."""
    rows: Array
    """The row of the truth of each scored capture."""
    captures: Array
    """For each item, the place of its capture in `rows`."""
    described: Mapping[str, pa.Array]
    """What the truth itself says of each item."""
    results: Mapping[str, pa.Array]
    """How the model did on each item."""
    metric: str
    """The name of the mean of `values`."""
    values: Array
    losses: Array
    """Like `values`, but higher is always worse."""
    confusion: Mapping[tuple[int, int], int]
    """Objects or pixels, by their true and their predicted class. Those count from 1, and 0 is the background."""
    matches: Matches | None = None
    maps: Callable[[int], tuple[Array, Array]] | None = None
    """Reads the true and the predicted pixels of a capture."""


def described(objects: Instances, names: Sequence[str], sizes: Array) -> dict[str, pa.Array]:
    """The fields that every true object has. `sizes` are the heights and widths of the captures."""
    assert objects.ids is not None
    x, y, width, height = objects.boxes.T
    frame_height, frame_width = np.where(sizes > 0, sizes, np.nan)[objects.captures].T
    numbers = {
        SIZE: np.sqrt(objects.areas),
        "aspect_ratio": width / height,
        "center_x": (x + width / 2) / frame_width,
        "center_y": (y + height / 2) / frame_height,
        **dict(zip(BOX_FIELDS, objects.boxes.T, strict=True)),
    }
    return {
        "instance_id": pa.array(objects.ids, pa.int32(), mask=objects.ids == NO_ID),
        CLASS: pa.array(names, pa.string()).take(objects.classes),
        **{name: pa.array(values, mask=np.isnan(values)) for name, values in numbers.items()},
    }


def known_captures(scope: Scope, rows: Array, unknown: Mapping[int, str]) -> Array:
    """Flag the captures that can be scored, and note the others. Raises if there is none."""
    is_known = ~np.isin(np.arange(len(rows)), list(unknown))
    if unknown:
        example = f"{scope.key(rows[min(unknown)])}: {unknown[min(unknown)]}"
        if not is_known.any():
            raise DataError(f"None of the {len(rows):,} captures can be scored. The first is {example}.")
        scope.notes.append(f"Captures that cannot be scored: {len(unknown):,}. The first is {example}.")
    return is_known
