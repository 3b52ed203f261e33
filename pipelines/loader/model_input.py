"""Which picture a detector is given, and on what scale."""

from collections.abc import Iterator, Mapping

from gtpipe.errors import ArgumentError, DataError
from gtpipe.perception.exporters.common.columns import Columns
from gtpipe.perception.model import kinds, links
from gtpipe.perception.model.captures import Key
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.image_values import NORMALIZED, full_scale, is_colorized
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


def divisor(picture: Column, values: Array, capture: Key) -> float:
    """What brings the picture to 0 to 1. A normalized one stays as it is."""
    if picture.encoding == NORMALIZED:
        return 1
    if (scale := full_scale(picture)) is None and (highest := values.max(initial=0)) > 1:
        raise DataError(
            f"{capture}: '{picture.name}' has values up to {highest:g}, and nothing says which value is white. "
            "Set 'full_scale' on the step that makes it, or add a 'normalize' step with that key."
        )
    return scale or 1


def _ancestry(column: Column | None, known: Mapping[str, Column]) -> Iterator[Column]:
    """The column, and those that it was made from."""
    seen = set()
    while column and column.name not in seen:
        yield column
        seen.add(column.name)
        column = known.get(column.derived_from or "")


def _shows_the_scene(column: Column) -> bool:
    return column.kind in _IMAGES and not is_colorized(column)


def _is_from_camera(column: Column) -> bool:
    return column.kind == kinds.RGB or column.encoding == NORMALIZED
