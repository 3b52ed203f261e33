"""Which camera and which instance mask a column belongs to, and whether it is up to date."""

import dataclasses
import re
from collections.abc import Iterable, Sequence

from gtpipe.errors import ArgumentError
from gtpipe.perception.model import kinds
from gtpipe.perception.model.schema import Column

UNKNOWN = ""
"""A link to one of several columns, of which nothing says which. Leaving out the others does not settle it."""

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+")
_PLAIN_WORDS = {kinds.CAMERA: {"camera", "cam"}, kinds.INSTANCE: {"instance", "mask"}}
_OBJECTS = *kinds.OBJECT_LISTS, kinds.HIERARCHY

# Three ways to give the same surface. Normals are no part of it: they stay right where depth is clipped or noisy.
_SURFACE = kinds.DEPTH, kinds.RANGE, kinds.POSITION


def camera_of(column: Column, columns: Iterable[Column]) -> Column | None:
    """The camera of `column`, or None if it is not among `columns`. Raises if that is ambiguous."""
    if column.kind == kinds.CAMERA:
        return column
    return _linked(column, column.camera, [each for each in columns if each.kind == kinds.CAMERA], "cameras")


def mask_of(column: Column, columns: Iterable[Column]) -> Column | None:
    """The instance mask that paints the objects of `column`, or None. Raises if that is ambiguous."""
    masks = [each for each in columns if each.kind == kinds.INSTANCE]
    if name := column.mask or next((each.name for each in masks if each.objects == column.name), None):
        return _linked(column, name, masks, "masks")
    # Another camera's mask does not show these objects, and one of an unknown camera may not.
    masks = [each for each in masks if not (each.camera and column.camera) or each.camera == column.camera]
    is_in_doubt = UNKNOWN in (column.camera, *(each.camera for each in masks))
    return _linked(column, UNKNOWN if is_in_doubt else column.mask, masks, "masks")


def up_to_date(columns: Iterable[Column]) -> list[Column]:
    """The columns that no later change of another has superseded."""
    return [column for column in columns if column.superseded_by is None]


def can_have_camera(column: Column) -> bool:
    """Whether the column describes what one camera sees."""
    return bool(column.dims) or column.kind in _OBJECTS


def can_have_mask(column: Column) -> bool:
    """Whether the column describes objects that an instance mask may paint."""
    return column.kind in (*_OBJECTS, kinds.SEMANTIC)


def with_inferred_links(columns: Iterable[Column]) -> list[Column]:
    """Where there are several cameras or masks, link the columns whose names leave no doubt.

    `depth_right` goes with `camera_right`, and then `depth` with `camera`. Other columns get an UNKNOWN camera.
    """
    columns = list(columns)
    cameras, masks = ([each for each in columns if each.kind == kind] for kind in (kinds.CAMERA, kinds.INSTANCE))
    linked = {}
    for column in columns:
        camera, mask = column.camera, column.mask
        if not camera and len(cameras) > 1 and can_have_camera(column):
            camera = _match_by_name(column, cameras, columns) or UNKNOWN
        if not mask and len(masks) > 1 and can_have_mask(column):
            mask = _match_by_name(column, masks, columns) or mask
        linked[column.name] = dataclasses.replace(column, camera=camera, mask=mask)
    # Objects and their mask are seen by one camera.
    pairs = [(each.name, each.mask or each.objects) for each in linked.values()]
    for one, other in (*((other, one) for one, other in pairs), *pairs):
        if one in linked and other in linked and linked[one].camera == UNKNOWN and linked[other].camera:
            linked[one] = dataclasses.replace(linked[one], camera=linked[other].camera)
    return list(linked.values())


def successors(column: Column, columns: Iterable[Column]) -> list[Column]:
    """The columns that supersede `column`. In a capture that has none of them, it is still up to date.

    One step can change both depth and range, and `superseded_by` names only one. Empty if that one is gone.
    """
    columns = list(columns)
    named = [each for each in columns if each.name == column.superseded_by]
    return named and [*named, *(each for each in up_to_date(columns) if show_one_surface(column, each))]


def show_one_surface(one: Column, other: Column) -> bool:
    """Whether two columns give one surface in different ways, as a camera's depth and range do."""
    return one.kind in _SURFACE and other.kind in _SURFACE and one.kind != other.kind and share_a_camera(one, other)


def share_a_camera(one: Column, other: Column) -> bool:
    """Whether two columns may belong to one camera. False only if each is known to have its own."""
    cameras = {each.name if each.kind == kinds.CAMERA else each.camera for each in (one, other)}
    return len(cameras) == 1 or not all(cameras)


def _linked(column: Column, name: str | None, choices: Sequence[Column], option: str) -> Column | None:
    """Follow a link, or take the only choice where there is no link. Raises if that is ambiguous."""
    candidates = [each for each in choices if not name or each.name == name]
    if len(candidates) > 1 or (candidates and name == UNKNOWN):
        names = ", ".join(each.name for each in candidates)
        raise ArgumentError(
            f"Nothing says {'which of' if len(candidates) > 1 else 'whether'} {names} goes with '{column.name}'. "
            f"Give gtpipe.write {option}={{{column.name!r}: {candidates[0].name!r}}}."
        )
    return candidates[0] if candidates else None


def _words(name: str) -> list[str]:
    return [word.casefold() for word in _WORDS.findall(name)]


def _match_by_name(column: Column, targets: Sequence[Column], columns: Sequence[Column]) -> str | None:
    """The one target whose name has the same prefix or suffix as the column's."""
    plain = _PLAIN_WORDS[targets[0].kind].union(set.intersection(*(set(_words(each.name)) for each in targets)))
    affixes = {each.name: [word for word in _words(each.name) if word not in plain] for each in targets}
    words = _words(column.name.replace(column.kind.name, "_"))  # the 2 of boxes2d names no camera
    found = [name for name, affix in affixes.items() if affix and affix in (words[: len(affix)], words[-len(affix) :])]
    if not found:
        # A name without an affix is known by being its kind's, or by a twin that has one.
        twins = [_words(each.name) for each in columns if each.kind == column.kind]
        own = _words(column.name)
        if not words or any(affix and (own + affix in twins or affix + own in twins) for affix in affixes.values()):
            found = [name for name, affix in affixes.items() if not affix]
    return found[0] if len(found) == 1 else None
