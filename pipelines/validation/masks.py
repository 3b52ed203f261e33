"""Masks against their lists of objects, and against the 2D boxes."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from gtpipe.perception import kinds
from gtpipe.perception.element_type import Array
from gtpipe.perception.formats.colors import BACKGROUND, IGNORED, is_instance_color, unlisted_color
from gtpipe.perception.formats.fields import JsonObject
from gtpipe.perception.id_maps import Regions, regions
from gtpipe.perception.schema import Column, Schema
from gtpipe.pipelines.validation.capture import Capture
from gtpipe.pipelines.validation.findings import Finding, Severity

# In pixels. Unity's boxes are exact; a step moves a box exactly, but a mask to the nearest pixel.
_EXACT, _AFTER_STEPS = 0.01, 1.01
_MOST_COLORS = 10


def palettes(schema: Schema) -> Iterator[Finding]:
    for column in schema.of_kind(kinds.SEMANTIC):
        named = ((f"'{label}'", color) for label, color in column.details.get("palette", {}).items())
        for color, labels in _sharing([("the background", BACKGROUND), *named]):
            message = f"{' and '.join(labels)} share the colour {color}, so the mask cannot tell them apart."
            yield Finding("shared_color", message, column=column.name)


def classes(capture: Capture) -> Iterator[Finding]:
    for column, ids in capture.maps(kinds.SEMANTIC):
        if ids.dtype.kind == "i" and ids.min() < IGNORED:
            yield from _unlisted_colors(regions(ids), column.name, lambda color: False)


def instances(capture: Capture) -> Iterator[Finding]:
    masks = [_Mask(capture, column, ids) for column, ids in capture.maps(kinds.INSTANCE) if ids.dtype.kind == "i"]
    for mask in masks:
        yield from mask.against_list()
    for column, boxes in capture.of_kind(kinds.BOXES2D):
        for box in boxes:
            knowing = [mask for mask in masks if mask.should_show(box)]
            findings = [mask.against_box(column, box) for mask in knowing]
            if findings and all(findings):
                yield from filter(None, findings[:1])


class _Mask:
    def __init__(self, capture: Capture, column: Column, ids: Array) -> None:
        self._capture, self._column, self._regions = capture, column, regions(ids)
        self._extents = dict(zip(self._regions.ids.tolist(), self._regions.extents.tolist(), strict=True))
        self._objects: list[JsonObject] | None = capture.values.get(column.objects or "")
        self._listed = {each["instance_id"] for each in self._objects or ()}
        self._labels = set(column.labels.values())
        self._tolerance = _AFTER_STEPS if capture.is_processed else _EXACT
        camera = capture.camera
        self._fits_boxes = not camera or camera["width"] is None or ids.shape == (camera["height"], camera["width"])
        self._children: dict[int, list[int]] = defaultdict(list)
        for id_, info in capture.object_info.items():
            if type(parent := info.get("parentInstanceId")) is int:
                self._children[parent].append(id_)
            if type(children := info.get("childrenInstanceIds")) is list:
                self._children[id_] += [child for child in children if type(child) is int]

    def against_list(self) -> Iterator[Finding]:
        name, is_processed = self._column.name, self._capture.is_processed
        colored = [(each["instance_id"], each["color"]) for each in self._objects or () if each["color"]]
        hidden = set()
        for color, ids in _sharing(dict(colored).items()):
            hidden.update(ids)
            message = f"The objects {', '.join(map(str, ids))} share the colour {color}."
            yield Finding("shared_color", message, column=name, instance_id=max(ids))
        for id_ in sorted(self._listed - self._extents.keys() - hidden):
            # A small object may fall between the pixels of a smaller image.
            yield Finding(
                "no_pixels", "It is listed, but has no pixels.", "note" if is_processed else "error", name, id_
            )
        colors = (info.get("color") for info in self._capture.object_info.values())
        known = {tuple(each) for each in colors if type(each) is list and all(type(part) is int for part in each)}
        yield from _unlisted_colors(self._regions, name, lambda color: color in known or is_instance_color(color))
        for id_, count in zip(self._regions.ids.tolist(), self._regions.counts.tolist(), strict=True):
            if id_ > 0 and id_ not in self._listed and self._objects is not None:
                message = f"It has {count:,} pixels, but is not listed."
                yield Finding("unlisted_color", message, "note" if is_processed else "error", name, id_)

    def should_show(self, box: JsonObject) -> bool:
        """Each labeler has its own table, so a box need not have a mask."""
        id_ = box["instance_id"]
        is_known = id_ in self._extents or box["label"] in self._labels or self._objects is None
        return self._fits_boxes and is_known and (id_ in self._extents or id_ not in self._listed)

    def against_box(self, column: Column, box: JsonObject) -> Finding | None:
        id_, shown = box["instance_id"], [box[name] for name in ("x", "y", "width", "height")]
        edges = np.array(shown, float)
        edges[2:] += edges[:2]
        own = self._extents.get(id_)
        if own is not None and (np.abs(edges - own) <= self._tolerance).all():
            return None
        if own is None:
            message = f"Its box is {_text(edges)}, but '{self._column.name}' has no pixel of it."
        else:
            message = f"Its box is {_text(edges)}, but its pixels in '{self._column.name}' span {_text(own)}."
        reason = None
        if own is None or self._holds(edges, np.array(own)):
            if self._capture.is_processed:
                reason = "A step moved the box exactly, and thin parts fell between the mask's pixels."
            elif self._takes_in_children(id_, edges, own):
                reason = "It takes in its children, as Unity's boxes do."
        if reason is None:
            return Finding("box_misses_mask", message, "error", column.name, id_)
        return Finding("box_misses_mask", f"{message} {reason}", "note", column.name, id_)

    def _holds(self, edges: Array, extents: Array) -> Any:
        return ((extents - edges) * [1, 1, -1, -1] >= -self._tolerance).all(axis=-1)

    def _takes_in_children(self, id_: int, edges: Array, own: Sequence[int] | None) -> bool:
        """Whether each edge of the box is the object's own, or that of a region inside that may be its child."""
        is_own = np.zeros(4, bool) if own is None else np.abs(edges - own) <= self._tolerance
        on_edges = [self._by_edge.get((side, edges[side].round()), []) for side in np.flatnonzero(~is_own)]
        places = np.concatenate(on_edges).astype(np.int64)
        ids, extents = self._regions.ids[places], self._regions.extents[places]
        is_inside = self._holds(edges, extents) & (ids != 0) & (ids != id_)
        is_on_edge = np.abs(extents - edges) <= self._tolerance
        if self._children:
            family = self._descendants(id_)
            may_be_child = np.isin(ids, list(family)) | ((ids < 0) & bool(family - self._listed))
        elif own is not None and (is_on_edge[is_inside] | is_own).all(axis=1).any():
            return True  # with no hierarchy to go by, the box of exactly two objects is no accident
        else:
            may_be_child = ids < 0
        return bool((is_on_edge[is_inside & may_be_child].any(axis=0) | is_own).all())

    @functools.cached_property
    def _by_edge(self) -> dict[Any, list[int]]:
        """The regions that have an edge there, so that a box is not held against all of them."""
        found = defaultdict(list)
        for place, extent in enumerate(self._regions.extents.tolist()):
            for edge in enumerate(extent):
                found[edge].append(place)
        return found

    def _descendants(self, id_: int) -> set[int]:
        found: set[int] = set()
        waiting = [id_]
        while waiting:
            new = set(self._children.get(waiting.pop(), ())) - found
            found |= new
            waiting += new
        return found


def _sharing(colored: Iterable[tuple[Any, Sequence[int]]]) -> list[tuple[tuple[int, ...], list[Any]]]:
    owners = defaultdict(list)
    for owner, color in colored:
        owners[tuple(color)].append(owner)
    return [(color, each) for color, each in owners.items() if len(each) > 1]


def _unlisted_colors(found: Regions, column: str, is_meant: Callable[[tuple[int, ...]], bool]) -> Iterator[Finding]:
    """A mask that an editor has smoothed has thousands, so only the commonest are named."""
    groups: dict[Severity, list[tuple[int, tuple[int, ...]]]] = {"error": [], "note": []}
    for id_, count in zip(found.ids.tolist(), found.counts.tolist(), strict=True):
        if id_ < IGNORED:
            color = unlisted_color(id_)
            groups["note" if is_meant(color) else "error"].append((count, color))
    for severity, colors in groups.items():
        why = " Unity also paints objects whose label the labeler does not have." * (severity == "note")
        colors.sort(reverse=True)
        for count, each in colors[:_MOST_COLORS]:
            pixels = f"{count:,} pixels have" if count > 1 else "1 pixel has"
            yield Finding(
                "unlisted_color", f"{pixels} the colour {each}, which the mask does not list.{why}", severity, column
            )
        if rest := colors[_MOST_COLORS:]:
            message = f"{sum(count for count, _ in rest):,} more pixels have {len(rest):,} other such colours."
            yield Finding("unlisted_color", message, severity, column)


def _text(edges: Iterable[float]) -> str:
    left, top, right, bottom = edges
    return f"{right - left:g}x{bottom - top:g} at ({left:g}, {top:g})"
