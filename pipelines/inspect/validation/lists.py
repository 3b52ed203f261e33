"""Lists of objects against each other: who is in them, under which label, and how large."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gtpipe.perception.codecs.colors import IGNORED
from gtpipe.perception.model import kinds
from gtpipe.perception.readers.solo.columns import METRICS
from gtpipe.pipelines.inspect.validation.capture import objects_in
from gtpipe.pipelines.inspect.validation.findings import Finding
from gtpipe.pipelines.inspect.validation.frame import LISTS, Frame
from gtpipe.pipelines.inspect.validation.labels import Objects, box_text
from gtpipe.pipelines.inspect.validation.semantic import unboxed_classes

_LABELLED = kinds.INSTANCES, kinds.BOXES2D, kinds.BOXES3D, kinds.KEYPOINTS


class Absence(NamedTuple):
    """An object that a list lacks. Whether that is a fault depends on whether its labeler covers the class."""

    finding: Finding
    label: str
    is_declared: bool
    """Whether the labeler is known to list every visible object of the class."""


def repeats(frame: Frame) -> Iterator[Finding]:
    for objects in frame.lists(*LISTS):
        frame.mark_checked("duplicate_object")
        for id_, count in Counter(objects.ids).items():
            if count > 1:
                yield Finding("duplicate_object", f"It is listed {count} times.", "error", objects.column.name, id_)


def boxes_in_image(frame: Frame) -> Iterator[Finding]:
    """Unity's boxes are those of pixels. Others may take in what lies outside the image."""
    for boxes in frame.lists(kinds.BOXES2D) if frame.size else ():
        frame.mark_checked("box_outside_image")
        assert frame.size
        low, high = boxes.edges[:, :2], boxes.edges[:, 2:]
        if frame.capture.source_capture and not frame.applied.is_processed:
            fits = (low >= 0) & (high <= frame.size) & (low < high)
        else:
            fits = (high >= 0) & (low <= frame.size) & (low <= high)
        for at in np.flatnonzero(~fits.all(axis=1)):
            if not frame.is_wrong(boxes.column, id_ := boxes.ids[at]):
                message = f"Its box is {box_text(boxes.edges[at])}, in an image of {frame.size[0]}x{frame.size[1]}."
                yield Finding("box_outside_image", message, "error", boxes.column.name, id_)


def labels(frame: Frame) -> Iterator[Finding]:
    """An object may have several labels, and a labeler takes the first that is in its table.

    So two labelers may differ, but not if each has both names.
    """
    for first, second in itertools.combinations(frame.lists(*_LABELLED), 2):
        if frame.share_ids(first, second) and not frame.applied.names_may_differ:
            frame.mark_checked("label_mismatch")
            for id_, name in first.names.items():
                other = second.names.get(id_, name)
                is_known = frame.is_wrong(first.column, id_) or frame.is_wrong(second.column, id_)
                if other != name and name in second.classes and other in first.classes and not is_known:
                    message = f"It is '{other}' here, but '{name}' in '{first.column.name}'."
                    yield Finding("label_mismatch", message, "error", second.column.name, id_)


def pixel_counts(frame: Frame) -> Iterator[Finding]:
    for objects in frame.lists(kinds.INSTANCES):
        masks = frame.masks_of(objects.column)[:1]
        lists = [] if masks else list(frame.partners(objects, kinds.BOXES2D))
        counted = {each["instance_id"]: each["visible_pixels"] for each in objects.records}
        counted = {id_: count for id_, count in counted.items() if count is not None}
        if (masks or lists) and (counted or not objects.ids):
            frame.mark_checked("pixel_count")
        for mask, (id_, count) in itertools.product(masks, counted.items()):
            own = mask.counts.get(id_, 0)
            family = own + sum(mask.counts.get(child, 0) for child in frame.capture.descendants(id_))
            if own and count not in (own, family) and not frame.is_wrong(mask.column, id_):
                message = f"It is listed with {count:,} pixels, but has {own:,} in '{mask.column.name}'."
                yield Finding("pixel_count", message, "error", objects.column.name, id_)
        # Without a mask, a step cannot count again.
        for boxes in () if frame.applied.is_processed else lists:
            areas = np.prod(boxes.edges[:, 2:] - boxes.edges[:, :2], axis=1)
            for id_, area, edges in zip(boxes.ids, areas, boxes.edges, strict=True):
                if counted.get(id_, 0) > area and not frame.is_wrong(boxes.column, id_):
                    message = f"It is listed with {counted[id_]:,} pixels, but its box is only {box_text(edges)}."
                    yield Finding("pixel_count", message, "error", objects.column.name, id_)


def absences(frame: Frame) -> Iterator[Absence]:
    """The objects that one list shows and another lacks."""
    for objects in frame.lists(*LISTS):
        shown: dict[int, tuple[str, str]] = {}
        for other in frame.partners(objects, *_LABELLED):
            frame.mark_checked("missing_object")
            for id_ in _visible(frame, other):
                if id_ not in shown or shown[id_][0] not in objects.classes:
                    shown[id_] = other.names[id_], other.column.name
        for id_, (label, witness) in shown.items():
            if id_ not in objects.places and not _is_excused(frame, objects, id_):
                message = f"It lacks this '{label}', which '{witness}' shows."
                finding = Finding("missing_object", message, "error", objects.column.name, id_)
                yield Absence(finding, label, _is_declared(objects, label))
    if not (frame.lists(kinds.INSTANCES) or frame.applied.is_processed or frame.capture.children):
        yield from _uncounted(frame)
    for objects, label, mask in unboxed_classes(frame):
        message = f"It has no '{label}', which '{mask.column.name}' shows."
        finding = Finding("missing_object", message, "error", objects.column.name)
        yield Absence(finding, label, _is_declared(objects, label))


def classes_listed(frame: Frame) -> set[tuple[str, str]]:
    """Each list's name, with each class that it has an object of."""
    found = set()
    for objects in frame.lists(*LISTS):
        for each in (objects, *frame.partners(objects, *_LABELLED)):
            found |= {(objects.column.name, name) for id_, name in each.names.items() if id_ in objects.places}
    return found


def _is_declared(objects: Objects, label: str) -> bool:
    """Not every model has joints, and before Perception 1.0 one with a skeleton has no 3D box."""
    return objects.column.kind in (kinds.BOXES2D, kinds.INSTANCES) and label in objects.classes


def _visible(frame: Frame, objects: Objects) -> list[int]:
    """Those of its objects that have a label and should have pixels."""
    column = objects.column
    ids = [id_ for id_ in objects.names if not frame.is_wrong(column, id_)]
    if column.kind == kinds.KEYPOINTS:
        ids = [id_ for id_ in ids if frame.joints[column.name][id_].is_visible.any()]
    # Unity lists only what has pixels. A step or a user may list objects that cannot be seen.
    is_unitys = frame.capture.source_capture and not frame.applied.is_processed
    for mask in frame.masks_of(column):
        # A colour that is not listed may be any object.
        if not is_unitys or mask.regions.ids[0] < IGNORED or column.kind == kinds.INSTANCES:
            ids = [id_ for id_ in ids if id_ in mask.counts and not frame.is_wrong(mask.column, id_)]
    return ids if column.kind != kinds.BOXES3D or is_unitys or frame.masks_of(column) else []


def _is_excused(frame: Frame, objects: Objects, id_: int) -> bool:
    if objects.column.kind == kinds.KEYPOINTS and objects.ids:
        return True  # An object whose joints are all hidden may be left out.
    if any(frame.is_wrong(mask.column, id_) for mask in frame.masks_of(objects.column)):
        return True
    if objects.column.kind == kinds.INSTANCES and frame.applied.is_processed:
        return True
    children = frame.capture.children or {}
    return any(id_ in frame.capture.descendants(parent) for parent in children.keys() & objects.places.keys())


def _uncounted(frame: Frame) -> Iterator[Absence]:
    """Unity's object count against the 2D boxes, where no list says which objects it counted."""
    counts = [
        (each["labelName"], each["count"])
        for metric in objects_in(frame.capture.values.get(METRICS))
        for each in objects_in(metric.get("values"))
        if type(each.get("labelName")) is str and type(each.get("count")) is int and "labelId" in each
    ]
    for boxes, (label, count) in itertools.product(frame.lists(kinds.BOXES2D), counts):
        frame.mark_checked("missing_object")
        if count and label not in boxes.names.values() and label in boxes.classes:
            message = f"It has no '{label}', but the object count has {count:,}."
            yield Absence(Finding("missing_object", message, "error", boxes.column.name), label, True)
