"""A semantic mask against the instance mask, or against boxes where there is none."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from gtpipe.perception.codecs.colors import BACKGROUND
from gtpipe.perception.labels.id_maps import regions
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.inspect.validation.findings import Finding
from gtpipe.pipelines.inspect.validation.frame import Frame
from gtpipe.pipelines.inspect.validation.labels import Mask, Objects, box_text, covered_classes
from gtpipe.pipelines.inspect.validation.pixels import pixel_extent

# The two masks are rendered apart, so they may differ in a few pixels.
_MOST_DIFFERENT, _FEWEST_DIFFERENT = 0.002, 4
_CHECK = "semantic_mismatch"


def semantic(frame: Frame) -> Iterator[Finding]:
    for mask in frame.semantic_masks if frame.is_one_view else ():
        classes = distinct_classes(frame, mask)
        for instances in frame.masks_of(mask.column)[:1]:
            frame.mark_checked(_CHECK)
            yield from _against_instances(frame, mask, classes, instances)
        if not frame.instance_masks:
            lists = [(each, each.edges) for each in frame.lists(kinds.BOXES2D)]
            for objects, edges in lists or [(each.objects, each.edges) for each in frame.boxes3d]:
                frame.mark_checked(_CHECK)
                yield from _against_boxes(frame, mask, classes, objects, edges)


def distinct_classes(frame: Frame, mask: Mask) -> dict[int, str]:
    """Those that the mask is known to paint, and can tell from each other and from the background."""
    palette = {name: tuple(color) for name, color in mask.column.details.get("palette", {}).items()}
    users, covered = Counter([tuple(BACKGROUND), *palette.values()]), covered_classes(mask.column)
    return {
        id_: name
        for id_, name in mask.column.labels.items()
        if id_ and users[palette.get(name, ())] < 2
        if id_ in mask.counts or (name in covered and not frame.applied.is_merged)
    }


def _is_never_painted(frame: Frame, mask: Mask, name: str | None) -> bool:
    """Whether the mask has that class nowhere in the run, as when the class is wrong throughout."""
    is_comparable = not (frame.applied.is_merged or frame.applied.names_may_differ)
    return is_comparable and name is not None and name not in covered_classes(mask.column)


def _is_many(count: int, total: int) -> bool:
    return count >= _FEWEST_DIFFERENT and count > _MOST_DIFFERENT * total


def _against_instances(frame: Frame, mask: Mask, classes: dict[int, str], instances: Mask) -> Iterator[Finding]:
    pairs = regions((instances.ids.astype(np.int64) << 32) + mask.ids.clip(min=-1) + 1)
    pixels: dict[int, Counter[int]] = defaultdict(Counter)
    for pair, count in zip(pairs.ids.tolist(), pairs.counts.tolist(), strict=True):
        if (class_id := (pair & 0xFFFFFFFF) - 1) in classes or class_id == 0:
            pixels[pair >> 32][class_id] = count
    lists = [each for each in frame.lists(kinds.INSTANCES, kinds.BOXES2D) if instances in frame.masks_of(each.column)]
    lists = [] if frame.applied.names_may_differ else lists
    names = {id_: name for each in lists[:1] for id_, name in each.names.items()}
    table = lists[0].classes if lists else set()
    for id_, own in pixels.items():
        if id_ <= 0 or frame.is_wrong(instances.column, id_):
            continue
        (commonest, count), *_ = own.most_common()
        name, found = names.get(id_), classes.get(commonest)
        # As in `lists.labels`, another name is wrong only if both labelers have both.
        is_paintable = name in classes.values() or (found and _is_never_painted(frame, mask, name))
        if is_paintable and found != name and (found is None or found in table):
            where = f"'{found}'" if found else "background"
            message = f"It is '{name}' in '{lists[0].column.name}', but its pixels are {where} here."
            if count >= _FEWEST_DIFFERENT:
                yield Finding(_CHECK, message, "error", mask.column.name, id_)
        elif _is_many(others := own.total() - count, own.total()):
            message = f"{others:,} of its {own.total():,} pixels in '{instances.column.name}' have another class here."
            yield Finding(_CHECK, message, "error", mask.column.name, id_)
    lost = {name for id_, name in names.items() if id_ not in instances.counts}
    for class_id, count in pixels[0].items():
        if classes.get(class_id) in table - lost and _is_many(count, mask.counts[class_id]):
            message = f"{count:,} pixels of '{classes[class_id]}' are background in '{instances.column.name}'."
            yield Finding(_CHECK, message, "error", mask.column.name)


def _against_boxes(
    frame: Frame, mask: Mask, classes: dict[int, str], objects: Objects, edges: Array
) -> Iterator[Finding]:
    """A box holds pixels of its class, and the boxes of a class hold all its pixels."""
    assert frame.size
    ids = {name: id_ for id_, name in classes.items()}
    other_names = [id_ for id_, name in mask.column.labels.items() if name not in objects.classes]
    is_2d, is_exact = objects.column.kind == kinds.BOXES2D, not frame.applied.is_processed
    margin = 0 if is_2d and is_exact else 1.5 * frame.grain
    uncovered, unpainted = mask.ids.copy(), []
    for id_, own in zip(objects.ids, edges, strict=True):
        name = objects.names.get(id_)
        is_known = np.isfinite(own).all()
        inside = pixel_extent(own, margin, frame.size) if is_known else np.s_[:, :]
        if name not in ids:
            unpainted.append((id_, name, inside))
            continue
        uncovered[inside][mask.ids[inside] == ids[name]] = 0
        if is_known and is_exact and not frame.is_wrong(objects.column, id_):
            is_own = np.isin(mask.ids[inside], [ids[name], *other_names])
            is_tight = is_2d and is_own.size and not frame.may_have_children(objects, id_)
            parts = [is_own[:2], is_own[-2:], is_own[:, :2], is_own[:, -2:]] if is_tight else [is_own]
            if not all(part.any() for part in parts) and (is_2d or frame.capture.source_capture):
                lack = f"reach all sides of its box, {box_text(own)}" if is_own.any() else f"lie in {box_text(own)}"
                message = f"The pixels of '{name}' in '{mask.column.name}' do not {lack}."
                yield Finding(_CHECK, message, "error", objects.column.name, id_)
    for id_, name, inside in unpainted if is_2d and is_exact else ():
        for class_id in np.unique(uncovered[inside]).tolist() if _is_never_painted(frame, mask, name) else ():
            is_own = uncovered[inside] == class_id
            is_tight = all(part.any() for part in (is_own[:2], is_own[-2:], is_own[:, :2], is_own[:, -2:]))
            if is_tight and classes.get(class_id) in objects.classes:
                message = f"It is '{name}' here, but its pixels are '{classes[class_id]}' in '{mask.column.name}'."
                yield Finding(_CHECK, message, "error", objects.column.name, id_)
    for _, _, inside in unpainted:
        uncovered[inside] = 0
    # A step may remove a box and keep its pixels. A class may have no 3D boxes.
    boxed = set() if frame.applied.removes_objects else set(objects.names.values())
    left = regions(uncovered)
    for class_id, count in zip(left.ids.tolist(), left.counts.tolist(), strict=True):
        name = classes.get(class_id)
        if name in boxed and _is_many(count, mask.counts[class_id]):
            message = f"{count:,} pixels of '{name}' in '{mask.column.name}' lie in no box of that class."
            yield Finding(_CHECK, message, "error", objects.column.name)


def unboxed_classes(frame: Frame) -> Iterator[tuple[Objects, str, Mask]]:
    """The classes that a semantic mask shows, and of which a list of boxes has no object."""
    if frame.instance_masks or frame.applied.removes_objects or not frame.is_one_view:
        return
    for mask in frame.semantic_masks:
        shown = {
            name for id_, name in distinct_classes(frame, mask).items() if mask.counts.get(id_, 0) >= _FEWEST_DIFFERENT
        }
        for objects in frame.lists(kinds.BOXES2D, kinds.BOXES3D):
            frame.mark_checked("missing_object")
            listed = set(objects.names.values())
            # A box with a name that the mask does not know may be of any class.
            if listed <= covered_classes(mask.column):
                yield from ((objects, name, mask) for name in sorted(shown - listed))
