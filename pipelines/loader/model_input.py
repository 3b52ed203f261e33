"""Which picture a detector is given, and on what scale."""

from collections.abc import Iterator, Mapping

import numpy as np

from gtpipe.errors import ArgumentError, DataError
from gtpipe.perception.exporters.common.columns import Columns
from gtpipe.perception.model import kinds, links
from gtpipe.perception.model.captures import Key
from gtpipe.perception.model.element_type import Array, ElementType
from gtpipe.perception.model.image_values import BYTE_SCALE, NORMALIZED, full_scale, is_colorized
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.plan.plan import Plan

_IMAGES = kinds.RGB, kinds.IMAGE


def input_image(plan: Plan, columns: Columns, boxes: Column) -> Column:
    """The picked picture, or else the last that steps made of the camera's. Never one that shows labels."""
    known = {new.name: new for change in plan.changes for _, new in change.columns} | dict(plan.offered)
    pictures = links.up_to_date(plan.offered.of_kind(*_IMAGES))
    pictures = [each for each in pictures if not (each.camera and boxes.camera) or each.camera == boxes.camera]
    ancestry = {each.name: list(_ancestry(each, known)) for each in pictures}
    pictures = [each for each in pictures if all(map(_shows_the_scene, ancestry[each.name]))]
    # Another labeler's image is no stand-in for the camera's.
    pictures = [each for each in pictures if any(map(_is_from_camera, ancestry[each.name]))] or pictures
    pictures = [each for each in pictures if not _is_side_result(ancestry[each.name])] or pictures
    inputs = {older.name for each in pictures for older in ancestry[each.name][1:]}
    pictures = [each for each in pictures if each.name not in inputs]
    # Older datasets do not say what a normalized picture was made from.
    pictures = [each for each in pictures if each.encoding == NORMALIZED] or pictures
    pictures = list(filter(columns.is_picked, plan.offered.of_kind(*_IMAGES))) or pictures
    if not pictures:
        raise columns.lack("the camera's picture")
    if len(pictures) > 1:
        names = ", ".join(each.name for each in pictures)
        raise ArgumentError(f"Detection takes one picture. Choose with 'pick' among: {names}.")
    columns.use(pictures[0].name)
    return pictures[0]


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


def _shows_the_scene(column: Column) -> bool:
    return column.kind in _IMAGES and not is_colorized(column)


def _is_from_camera(column: Column) -> bool:
    return column.kind == kinds.RGB or column.encoding == NORMALIZED
