"""Which image a detector is given, and on what scale."""

from collections.abc import Iterator, Mapping

import numpy as np

from gtpipe.errors import DataError
from gtpipe.perception.labels.column_choice import ColumnChooser
from gtpipe.perception.model import kinds, links
from gtpipe.perception.model.captures import Key
from gtpipe.perception.model.element_type import Array, ElementType
from gtpipe.perception.model.image_values import BYTE_SCALE, NORMALIZED, full_scale, is_colorized
from gtpipe.perception.model.schema import Column, only
from gtpipe.pipelines.plan.plan import Plan

_IMAGES = kinds.RGB, kinds.IMAGE


def input_image(plan: Plan, chooser: ColumnChooser, camera: str | None) -> Column:
    """Choose the picked image, or else the last that steps made of the camera's. Never one that shows labels."""
    known = {new.name: new for change in plan.changes for _, new in change.columns} | dict(plan.offered)
    images = links.up_to_date(plan.offered.of_kind(*_IMAGES))
    lines = [list(_ancestry(each, known)) for each in images if not (each.camera and camera) or each.camera == camera]
    lines = [line for line in lines if all(each.kind in _IMAGES and not is_colorized(each) for each in line)]
    # Another labeler's image is no stand-in for the camera's.
    lines = [line for line in lines if any(map(_is_from_camera, line))] or lines
    lines = [line for line in lines if not _is_side_result(line)] or lines
    inputs = {older.name for line in lines for older in line[1:]}
    images = [line[0] for line in lines if line[0].name not in inputs]
    # Older datasets do not say what a normalized image was made from.
    images = [each for each in images if each.encoding == NORMALIZED] or images
    picked = list(filter(chooser.is_picked, plan.offered.of_kind(*_IMAGES)))
    if not (image := only(picked or images, "Detection takes one image. Choose it with 'pick'.")):
        raise chooser.lack("the camera's image")
    chooser.use(image.name)
    return image


def model_values(image: Column, values: Array, capture: Key) -> Array:
    """The image as float32 (C, H, W) from 0 to 1. A normalized one keeps its values."""
    values = np.atleast_3d(values)
    values = np.array(
        values if image.dims == kinds.CHANNELS_FIRST else values.transpose(2, 0, 1), np.float32, order="C"
    )
    if white := full_scale(image):
        values /= white
        # An op may have brightened a pixel past white. Bytes cannot be.
        return values if image.element_type is ElementType.BYTE and white == BYTE_SCALE else values.clip(0, 1)
    if image.encoding != NORMALIZED and (highest := values.max(initial=0)) > 1:
        raise DataError(
            f"{capture}: '{image.name}' has values up to {highest:g}, and nothing says which value is white. "
            "Set 'full_scale' on the step that makes it, or add a 'normalize' step with that setting."
        )
    return values


def _ancestry(column: Column | None, known: Mapping[str, Column]) -> Iterator[Column]:
    """The column, and those that it was made from."""
    seen = set()
    while column and column.name not in seen:
        yield column
        seen.add(column.name)
        column = known.get(column.derived_from or "")


def _is_side_result(ancestry: list[Column]) -> bool:
    """Whether an image lacks the three colours, as an edge map does, and is not what `normalize` wrote."""
    image, *older = ancestry
    channels = image.shape[image.dims.index(kinds.CHANNEL)] if kinds.CHANNEL in image.dims else 1
    is_from_normalize = image.encoding == NORMALIZED and all(each.encoding != NORMALIZED for each in older)
    return channels not in (3, None) and not is_from_normalize


def _is_from_camera(column: Column) -> bool:
    return column.kind == kinds.RGB or column.encoding == NORMALIZED
