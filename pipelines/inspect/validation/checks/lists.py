"""Checks of the lists of objects against each other and against the frame."""

import itertools
from collections import Counter

import numpy as np

from gtpipe.perception.model import kinds
from gtpipe.pipelines.inspect.validation.findings import CHECKED, Problem, Results, box_text
from gtpipe.pipelines.inspect.validation.frame import LISTS, Frame

LABELLED = kinds.INSTANCES, kinds.BOXES2D, kinds.BOXES3D, kinds.KEYPOINTS


def duplicates(frame: Frame) -> Results:
    """No list has an object twice."""
    for objects in frame.lists(*LISTS):
        yield CHECKED
        for id_, count in Counter(objects.ids).items():
            if count > 1:
                yield Problem(f"It is listed {count} times.", objects.column, id_)


def boxes_in_image(frame: Frame) -> Results:
    """Unity's 2D boxes lie inside the image. Others need only touch it."""
    for boxes in frame.lists(kinds.BOXES2D) if frame.has_size else ():
        yield CHECKED
        low, high = boxes.edges[:, :2], boxes.edges[:, 2:]
        if frame.is_as_rendered:
            fits = (low >= 0) & (high <= frame.size) & (low < high)
        else:
            fits = (high >= 0) & (low <= frame.size) & (low <= high)
        for at in np.flatnonzero(~fits.all(axis=1)):
            if not frame.is_wrong(boxes.ids[at], boxes):
                message = f"Its box is {box_text(boxes.edges[at])}, in an image of {frame.size[0]}x{frame.size[1]}."
                yield Problem(message, boxes.column, boxes.ids[at])


def labels_agree(frame: Frame) -> Results:
    """Two lists give an object one class, if each labeler has both classes.

    An object may have several labels, and a labeler takes the first that is in its table.
    """
    for first, second in itertools.combinations(frame.lists(*LABELLED), 2):
        if not frame.share_ids(first, second) or frame.applied.names_may_differ:
            continue
        yield CHECKED
        for id_, name in first.names.items():
            other = second.names.get(id_, name)
            differs = other != name and name in second.classes and other in first.classes
            if differs and not frame.is_wrong(id_, first, second):
                yield Problem(f"It is '{other}' here, but '{name}' in '{first.column.name}'.", second.column, id_)


def pixel_counts(frame: Frame) -> Results:
    """`visible_pixels` is the count in the mask or, without a mask, fits in the 2D box."""
    for objects in frame.lists(kinds.INSTANCES):
        masks, counts = frame.masks_of(objects.column)[:1], objects.field("visible_pixels")
        lists = [] if masks else list(frame.partners(objects, kinds.BOXES2D))
        if (masks or lists) and (counts or not objects.ids):
            yield CHECKED
        for mask, (id_, count) in itertools.product(masks, counts.items()):
            own = mask.counts.get(id_, 0)
            family = own + sum(mask.counts.get(child, 0) for child in frame.children(id_))
            if own and count not in (own, family) and not frame.is_wrong(id_, mask):
                message = f"It is listed with {count:,} pixels, but has {own:,} in '{mask.column.name}'."
                yield Problem(message, objects.column, id_)
        # Without a mask, a step cannot count again.
        for boxes in () if frame.applied.is_processed else lists:
            areas = np.prod(boxes.edges[:, 2:] - boxes.edges[:, :2], axis=1)
            for id_, area, edges in zip(boxes.ids, areas, boxes.edges, strict=True):
                if counts.get(id_, 0) > area and not frame.is_wrong(id_, boxes):
                    message = f"It is listed with {counts[id_]:,} pixels, but its box is only {box_text(edges)}."
                    yield Problem(message, objects.column, id_)
