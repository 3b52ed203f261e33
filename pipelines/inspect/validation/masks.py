"""Masks against their lists of objects, and against the 2D boxes."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from gtpipe.perception.codecs.colors import BACKGROUND, IGNORED, is_instance_color, unlisted_color
from gtpipe.perception.labels.id_maps import Regions
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column, Schema
from gtpipe.pipelines.inspect.validation.findings import Finding, Severity
from gtpipe.pipelines.inspect.validation.frame import Frame
from gtpipe.pipelines.inspect.validation.labels import Mask, box_text, covered_classes

# In pixels. Unity's boxes are exact; a step moves a box exactly, but a mask to the nearest pixel.
_EXACT, _AFTER_STEPS = 0.01, 1.01
_MOST_COLORS = 10


def palettes(schema: Schema) -> Iterator[Finding]:
    for column in schema.of_kind(kinds.SEMANTIC):
        named = ((f"'{label}'", color) for label, color in column.details.get("palette", {}).items())
        for color, labels in _sharing([("the background", BACKGROUND), *named]):
            message = f"{' and '.join(labels)} share the colour {color}, so the mask cannot tell them apart."
            yield Finding("shared_color", message, column=column.name)


def classes(frame: Frame) -> Iterator[Finding]:
    for mask in frame.semantic_masks:
        frame.mark_checked("unlisted_color")
        if mask.column.details.get("palette"):
            frame.mark_checked("shared_color")
        yield from _unlisted_colors(mask.regions, mask.column.name, lambda color: False)


def instances(frame: Frame) -> Iterator[Finding]:
    checks = {mask: _MaskCheck(frame, mask) for mask in frame.instance_masks}
    for check in checks.values():
        yield from check.against_list()
    for boxes in frame.lists(kinds.BOXES2D):
        own = [checks[mask] for mask in frame.masks_of(boxes.column)]
        if own:
            frame.mark_checked("box_misses_mask")
        for id_, edges in zip(boxes.ids, boxes.edges, strict=True):
            knowing = [check for check in own if check.should_show(id_, boxes.names.get(id_))]
            findings = [check.against_box(boxes.column, id_, edges) for check in knowing]
            if findings and all(findings):
                yield from filter(None, findings[:1])


class _MaskCheck:
    def __init__(self, frame: Frame, mask: Mask) -> None:
        self._frame, self._capture, self._is_processed = frame, frame.capture, frame.applied.is_processed
        self._column, self._regions, self._extents = mask.column, mask.regions, mask.extents
        own = (each for each in frame.lists(kinds.INSTANCES) if each.column.name == mask.column.objects)
        self._objects = next((each.records for each in own), None)
        self._listed = {each["instance_id"] for each in self._objects or ()}
        self._labels = covered_classes(mask.column)
        self._tolerance = _AFTER_STEPS if self._is_processed else _EXACT

    def against_list(self) -> Iterator[Finding]:
        name, is_processed = self._column.name, self._is_processed
        colored = [(each["instance_id"], each["color"]) for each in self._objects or () if each["color"]]
        self._frame.mark_checked("unlisted_color")
        if self._objects is not None:
            self._frame.mark_checked("no_pixels")
            if colored or not self._objects:
                self._frame.mark_checked("shared_color")
        hidden = set()
        for color, ids in _sharing(dict(colored).items()):
            hidden.update(ids)
            for id_ in ids:
                self._frame.mark_wrong(name, id_)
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

    def should_show(self, id_: int, label: str | None) -> bool:
        """Each labeler has its own table, so a box need not have a mask."""
        is_known = id_ in self._extents or label in self._labels or self._objects is None
        return is_known and (id_ in self._extents or id_ not in self._listed)

    def against_box(self, column: Column, id_: int, edges: Array) -> Finding | None:
        own = self._extents.get(id_)
        if own is not None and (np.abs(edges - own) <= self._tolerance).all():
            return None
        if own is None:
            message = f"Its box is {box_text(edges)}, but '{self._column.name}' has no pixel of it."
        else:
            message = f"Its box is {box_text(edges)}, but its pixels in '{self._column.name}' span {box_text(own)}."
        reason = None
        if own is None or self._holds(edges, np.array(own)):
            if self._is_processed:
                reason = "A step moved the box exactly, and thin parts fell between the mask's pixels."
            elif self._takes_in_children(column, id_, edges, own):
                reason = "It takes in its children, as Unity's boxes do."
        if reason is None:
            return Finding("box_misses_mask", message, "error", column.name, id_)
        return Finding("box_misses_mask", f"{message} {reason}", "note", column.name, id_)

    def _holds(self, edges: Array, extents: Array) -> Any:
        return ((extents - edges) * [1, 1, -1, -1] >= -self._tolerance).all(axis=-1)

    def _takes_in_children(self, column: Column, id_: int, edges: Array, own: Sequence[int] | None) -> bool:
        """Whether each edge of the box is the object's own, or that of a region inside that may be its child."""
        is_own = np.zeros(4, bool) if own is None else np.abs(edges - own) <= self._tolerance
        on_edges = [self._by_edge.get((side, edges[side].round()), []) for side in np.flatnonzero(~is_own)]
        places = np.concatenate(on_edges).astype(np.int64)
        ids, extents = self._regions.ids[places], self._regions.extents[places]
        is_inside = self._holds(edges, extents) & (ids != 0) & (ids != id_)
        is_on_edge = np.abs(extents - edges) <= self._tolerance
        if self._capture.children:
            family = self._capture.descendants(id_)
            may_be_child = np.isin(ids, list(family)) | ((ids < 0) & bool(family - self._listed))
        else:
            may_be_child = (ids < 0) | (not column.tight)
        return bool((is_on_edge[is_inside & may_be_child].any(axis=0) | is_own).all())

    @functools.cached_property
    def _by_edge(self) -> dict[Any, list[int]]:
        """The regions that have an edge there, so that a box is not held against all of them."""
        found = defaultdict(list)
        for place, extent in enumerate(self._regions.extents.tolist()):
            for edge in enumerate(extent):
                found[edge].append(place)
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
