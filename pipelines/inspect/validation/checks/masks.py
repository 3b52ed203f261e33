"""Checks of instance and semantic masks against their lists, each other and the boxes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from gtpipe.perception.codecs.colors import BACKGROUND, is_instance_color, unlisted_color
from gtpipe.perception.labels.classes import covered_classes
from gtpipe.perception.labels.id_maps import regions
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.kinds import IGNORED
from gtpipe.perception.model.schema import Schema
from gtpipe.pipelines.inspect.validation.findings import CHECKED, Finding, Problem, Results, box_text
from gtpipe.pipelines.inspect.validation.frame import Frame
from gtpipe.pipelines.inspect.validation.labels import Mask, ObjectList, reaches_all_sides

# In pixels. Unity's boxes are exact; a step moves a box exactly, but a mask to the nearest pixel.
_EXACT, _AFTER_STEPS = 0.01, 1.01
# How far a drawn mask may pass its box: this share of its size, and this many pixels.
_DRAWN_SLACK, _DRAWN_PIXELS = 0.1, 2
_MOST_COLORS = 10
# The two masks are rendered apart, so they may differ in a few pixels.
_MOST_DIFFERENT, FEWEST_DIFFERENT = 0.002, 4


def palettes(schema: Schema) -> Iterator[Finding]:
    """Find the classes of a semantic mask that share a colour. This is checked once for a source."""
    for column in schema.of_kind(kinds.SEMANTIC):
        named = ((f"'{label}'", color) for label, color in column.details.get("palette", {}).items())
        for color, labels in _sharing([("the background", BACKGROUND), *named]):
            message = f"{' and '.join(labels)} share the colour {color}, so the mask cannot tell them apart."
            yield Finding("shared_color", message, column=column.name)


def shared_colors(frame: Frame) -> Results:
    """No two objects of an instance mask have one colour."""
    if any(mask.column.details.get("palette") for mask in frame.semantic_masks):
        yield CHECKED
    for mask, objects in _listed_masks(frame):
        colors = [(id_, color) for id_, color in objects.field("color").items() if color]
        if colors or not objects.ids:
            yield CHECKED
        for color, ids in _sharing(colors):
            frame.capture.wrong.update((mask.column.name, id_) for id_ in ids)
            yield Problem(f"The objects {', '.join(map(str, ids))} share the colour {color}.", mask.column, max(ids))


def _sharing(colored: Iterable[tuple[Any, Sequence[int]]]) -> list[tuple[tuple[int, ...], list[Any]]]:
    """Each colour that has several owners, with those."""
    owners = defaultdict(list)
    for owner, color in colored:
        owners[tuple(color)].append(owner)
    return [(color, each) for color, each in owners.items() if len(each) > 1]


def _listed_masks(frame: Frame) -> list[tuple[Mask, ObjectList]]:
    """Each instance mask that has its list of objects, with that list."""
    lists = {each.column.name: each for each in frame.lists(kinds.INSTANCES)}
    return [(mask, lists[mask.column.objects]) for mask in frame.instance_masks if mask.column.objects in lists]


def unpainted_objects(frame: Frame) -> Results:
    """A mask paints each object that it lists, though a small one may fall between the pixels of a smaller image."""
    for mask, objects in _listed_masks(frame):
        yield CHECKED
        for id_ in sorted(objects.places.keys() - mask.counts.keys()):
            if frame.extent(mask, id_) is None and not frame.is_wrong(id_, mask):
                yield Problem("It is listed, but has no pixels.", mask.column, id_, frame.applied.is_processed)


def unlisted_colors(frame: Frame) -> Results:
    """A mask paints nothing that it does not list."""
    for mask in frame.instance_masks:
        yield from _unknown_colors(frame, mask)
    crowds = frame.capture.held(frame.capture.schema.of_kind(kinds.CROWDS))
    no_objects = {each["instance_id"] for _, own in crowds for each in own}
    if not frame.is_unitys:  # the pixels that objects share
        no_objects.update(*frame.capture.descendants.values())
    for mask, objects in _listed_masks(frame):
        for id_, count in mask.counts.items():
            if id_ > 0 and id_ not in objects.places and id_ not in no_objects:
                message = f"It has {count:,} pixels, but is not listed."
                yield Problem(message, mask.column, id_, frame.applied.is_processed)
    for mask in frame.semantic_masks:
        yield from _unknown_colors(frame, mask)


def _unknown_colors(frame: Frame, mask: Mask) -> Results:
    """Report the commonest colours that have no id. A mask that an editor has smoothed has thousands."""
    yield CHECKED
    groups: dict[bool, list[tuple[int, tuple[int, ...]]]] = {False: [], True: []}
    for id_, count in mask.counts.items():
        if id_ < IGNORED:
            color: tuple[int, ...] = unlisted_color(id_)
            groups[mask.column.kind == kinds.INSTANCE and _is_an_objects(frame, color)].append((count, color))
    for is_note, colors in groups.items():
        why = " Unity also paints objects whose label the labeler does not have." if is_note else ""
        colors.sort(reverse=True)
        for count, color in colors[:_MOST_COLORS]:
            pixels = f"{count:,} pixels have" if count > 1 else "1 pixel has"
            message = f"{pixels} the colour {color}, which the mask does not list.{why}"
            yield Problem(message, mask.column, is_note=is_note)
        if rest := colors[_MOST_COLORS:]:
            message = f"{sum(count for count, _ in rest):,} more pixels have {len(rest):,} other such colours."
            yield Problem(message, mask.column, is_note=is_note)


def _is_an_objects(frame: Frame, color: tuple[int, ...]) -> bool:
    return is_instance_color(color) or any(each.get("color") == list(color) for each in frame.capture.metric_values)


def boxes_fit(frame: Frame) -> Results:
    """A 2D box is the tight box of its object's pixels, in some mask that should show the object."""
    listed = {mask: objects.places.keys() for mask, objects in _listed_masks(frame)}
    classes = {mask: covered_classes(mask.column) for mask in listed}

    def should_show(mask: Mask, id_: int, name: str | None) -> bool:
        # Each labeler has its own table, so a box need not have a mask. `unpainted_objects` reports listed ones.
        return id_ in mask.counts or mask not in listed or (name in classes[mask] and id_ not in listed[mask])

    for boxes in frame.lists(kinds.BOXES2D):
        masks = frame.masks_of(boxes.column)
        if masks:
            yield CHECKED
        for id_, edges in zip(boxes.ids, boxes.edges, strict=True):
            if frame.is_drawn:
                yield from (problem for mask in masks for problem in _drawn_misfit(frame, boxes, id_, edges, mask))
                continue
            showing = (mask for mask in masks if should_show(mask, id_, boxes.names.get(id_)))
            problems = [_misfit(frame, boxes, id_, edges, mask, listed.get(mask, ())) for mask in showing]
            if problems and all(problems):
                yield problems[0]


def _drawn_misfit(frame: Frame, boxes: ObjectList, id_: int, edges: Array, mask: Mask) -> Iterator[Problem]:
    """A box that was drawn apart from its mask may be loose, but must hold most of it."""
    if (own := frame.extent(mask, id_)) is not None:
        slack = np.tile(_DRAWN_SLACK * (own[2:] - own[:2]), 2) + _DRAWN_PIXELS * frame.pixel_scale
        if ((edges - own) * [1, 1, -1, -1] > slack).any():
            message = f"Its box is {box_text(edges)}, but its pixels in '{mask.column.name}' span {box_text(own)}."
            yield Problem(message, boxes.column, id_)


def _misfit(
    frame: Frame, boxes: ObjectList, id_: int, edges: Array, mask: Mask, listed: Iterable[int]
) -> Problem | None:
    """Say how a box differs from its pixels in one mask. A larger one is only noted where that can be explained."""
    tolerance = _AFTER_STEPS if frame.applied.is_processed else _EXACT
    own = frame.extent(mask, id_)
    is_own_edge = np.zeros(4, bool) if own is None else np.abs(edges - own) <= tolerance
    if is_own_edge.all():
        return None

    def holds(extents: Array) -> Any:
        return ((extents - edges) * [1, 1, -1, -1] >= -tolerance).all(axis=-1)

    def takes_in_children() -> bool:
        """Whether each edge of the box is the object's own, or that of a region inside it that may be its child."""
        is_on_edge = np.abs(mask.regions.extents - edges) <= tolerance
        near = np.flatnonzero(is_on_edge.any(axis=1))
        ids, family = mask.regions.ids[near], frame.children(id_)
        if frame.capture.descendants:
            may_be_child = np.isin(ids, family) | ((ids < 0) & any(child not in listed for child in family))
        else:
            may_be_child = (ids < 0) | (not boxes.column.tight)
        children = near[may_be_child & holds(mask.regions.extents[near]) & (ids != 0) & (ids != id_)]
        return bool((is_on_edge[children].any(axis=0) | is_own_edge).all())

    name, reason = mask.column.name, ""
    found = f"'{name}' has no pixel of it" if own is None else f"its pixels in '{name}' span {box_text(own)}"
    if own is None or holds(own):
        is_processed = frame.applied.is_processed
        if (frame.children(id_) or not is_processed) and takes_in_children():
            reason = " It takes in its children, as Unity's boxes do."
        elif is_processed:
            reason = " A step moved the box exactly, and thin parts fell between the mask's pixels."
    return Problem(f"Its box is {box_text(edges)}, but {found}.{reason}", boxes.column, id_, is_note=bool(reason))


def classes_agree(frame: Frame) -> Results:
    """A semantic mask agrees with the instance mask or, where there is none, with the boxes."""
    for mask in frame.semantic_masks if frame.is_one_view else ():
        for instances in frame.masks_of(mask.column)[:1]:
            yield CHECKED
            yield from _against_instances(frame, mask, instances)
        if not frame.instance_masks:
            for boxes in frame.lists(kinds.BOXES2D) or frame.boxes3d:
                yield CHECKED
                yield from _against_boxes(frame, mask, boxes)


def distinct_classes(frame: Frame, mask: Mask) -> dict[int, str]:
    """The classes that a semantic mask is known to paint, and can tell from each other and from the background."""
    palette = {name: tuple(color) for name, color in mask.column.details.get("palette", {}).items()}
    users = Counter([tuple(BACKGROUND), *palette.values()])
    covered = set() if frame.applied.is_merged else covered_classes(mask.column)
    return {
        id_: name
        for id_, name in mask.column.labels.items()
        if id_ and users[palette.get(name, ())] < 2 and (id_ in mask.counts or name in covered)
    }


def _is_never_painted(frame: Frame, mask: Mask, name: str | None) -> bool:
    """Whether the mask has that class nowhere in the run, as when the class is wrong throughout."""
    is_comparable = not (frame.applied.is_merged or frame.applied.names_may_differ)
    return is_comparable and name is not None and name not in covered_classes(mask.column)


def _is_many(count: int, total: int) -> bool:
    return count >= FEWEST_DIFFERENT and count > _MOST_DIFFERENT * total


def _against_instances(frame: Frame, mask: Mask, instances: Mask) -> Results:
    """An object's pixels have its class, and a class's pixels belong to objects."""
    classes = distinct_classes(frame, mask)
    pairs = regions((instances.ids.astype(np.int64) << 32) + mask.ids.clip(min=-1) + 1)
    pixels: dict[int, Counter[int]] = defaultdict(Counter)  # by instance id and class id
    for pair, count in zip(pairs.ids.tolist(), pairs.counts.tolist(), strict=True):
        class_id = (pair & 0xFFFFFFFF) - 1
        if class_id in classes or class_id == 0:
            pixels[pair >> 32][class_id] = count
    lists = [each for each in frame.lists(kinds.INSTANCES, kinds.BOXES2D) if instances in frame.masks_of(each.column)]
    names, table = (lists[0].names, lists[0].classes) if lists and not frame.applied.names_may_differ else ({}, set())
    for id_, own in pixels.items():
        if id_ <= 0 or frame.is_wrong(id_, instances):
            continue
        [(commonest, count)] = own.most_common(1)
        name, found, others = names.get(id_), classes.get(commonest), own.total() - count
        # As in `labels_agree`, another class is wrong only if the list's labeler has it.
        is_other = found != name and (found is None or found in table)
        if is_other and (name in classes.values() or (found and _is_never_painted(frame, mask, name))):
            where = f"'{found}'" if found else "background"
            if count >= FEWEST_DIFFERENT:
                message = f"It is '{name}' in '{lists[0].column.name}', but its pixels are {where} here."
                yield Problem(message, mask.column, id_)
        elif _is_many(others, own.total()):
            message = f"{others:,} of its {own.total():,} pixels in '{instances.column.name}' have another class here."
            yield Problem(message, mask.column, id_)
    painted = table - {name for id_, name in names.items() if id_ not in instances.counts}
    for class_id, count in pixels[0].items():
        if classes.get(class_id) in painted and _is_many(count, mask.counts[class_id]):
            message = f"{count:,} pixels of '{classes[class_id]}' are background in '{instances.column.name}'."
            yield Problem(message, mask.column)


def _against_boxes(frame: Frame, mask: Mask, boxes: ObjectList) -> Results:
    """A box holds pixels of its class, and the boxes of a class hold all its pixels."""
    classes, where = distinct_classes(frame, mask), f"in '{mask.column.name}'"
    class_ids = {name: id_ for id_, name in classes.items()}
    foreign_ids = [id_ for id_, name in mask.column.labels.items() if name not in boxes.classes]
    is_2d, is_exact = boxes.column.kind == kinds.BOXES2D, not frame.applied.is_processed
    margin = 0 if is_2d and is_exact else 1.5 * frame.pixel_scale
    uncovered, unpainted = mask.ids.copy(), []
    for id_, edges in zip(boxes.ids, boxes.edges, strict=True):
        name, is_known = boxes.names.get(id_), np.isfinite(edges).all()
        inside = frame.window(edges, margin) if is_known else np.s_[:, :]
        if name not in class_ids:
            unpainted.append((id_, name, inside))
            continue
        uncovered[inside][mask.ids[inside] == class_ids[name]] = 0
        if is_known and is_exact and (is_2d or frame.is_unitys) and not frame.is_wrong(id_, boxes):
            is_own = np.isin(mask.ids[inside], [class_ids[name], *foreign_ids])
            if not is_own.any():
                yield Problem(f"The pixels of '{name}' {where} do not lie in {box_text(edges)}.", boxes.column, id_)
            elif is_2d and not frame.may_have_children(boxes, id_) and not reaches_all_sides(is_own, 2):
                message = f"The pixels of '{name}' {where} do not reach all sides of its box, {box_text(edges)}."
                yield Problem(message, boxes.column, id_)
    for id_, name, inside in unpainted:
        if is_2d and is_exact and _is_never_painted(frame, mask, name):
            for class_id in np.unique(uncovered[inside]).tolist():
                if classes.get(class_id) in boxes.classes and reaches_all_sides(uncovered[inside] == class_id, 2):
                    message = f"It is '{name}' here, but its pixels are '{classes[class_id]}' {where}."
                    yield Problem(message, boxes.column, id_)
    for _, _, inside in unpainted:
        uncovered[inside] = 0
    # A step may remove a box and keep its pixels. A class may have no 3D boxes.
    boxed = set() if frame.applied.removes_objects else set(boxes.names.values())
    for class_id, count in Mask(mask.column, uncovered).counts.items():
        if classes.get(class_id) in boxed and _is_many(count, mask.counts[class_id]):
            message = f"{count:,} pixels of '{classes[class_id]}' {where} lie in no box of that class."
            yield Problem(message, boxes.column)
