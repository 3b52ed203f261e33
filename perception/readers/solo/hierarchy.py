"""Parents and their children. From Perception 1.0 on, a parent's 2D box takes in its children's pixels."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from typing import Any

from gtpipe.perception.io.json_fields import INTEGER, NATURAL, JsonObject, Objects, list_of
from gtpipe.perception.model.provenance import PIPELINES_KEY
from gtpipe.perception.readers.solo.record_types import INSTANCE_ID

CHILDREN, PARENT = "childrenInstanceIds", "parentInstanceId"

_IDS = list_of(NATURAL)
_NO_PARENT = -1
_BEFORE_PARENT_BOXES = re.compile(r"0\.(8|9|10|11|12)\.")


class Tightness(IntEnum):
    """What shows that 2D boxes span just the pixels of their objects."""

    NOTHING = 0
    VERSION = 1
    """The mask lists the objects, and nothing is said of children. Only an old version proves that there are none."""
    OBJECT_INFO = 2
    """The mask lists the objects, and the object info says that none has children."""


class Hierarchy:
    """The parents and children that one capture's object info lists. Making one raises Damage."""

    def __init__(self, infos: Sequence[Objects]) -> None:
        self._described: set[int] = set()
        children: dict[int, set[int]] = defaultdict(set)
        for objects in infos:
            lists, parents = objects.optional(CHILDREN, _IDS), objects.optional(PARENT, INTEGER)
            for instance_id, own, parent in zip(INSTANCE_ID.values(objects), lists, parents, strict=True):
                if own is not None:
                    self._described.add(instance_id)
                if own:
                    children[instance_id].update(own)
                if parent is not None and parent > 0:
                    children[parent].add(instance_id)
        self.children = {parent: sorted(each) for parent, each in sorted(children.items())}
        """The ids of the children of each object that has any."""
        is_empty = bool(infos) and not any(objects.items for objects in infos)
        self.is_known = bool(self._described or self.children) or is_empty

    def tightness(self, boxed: Iterable[int], masks: Iterable[Iterable[int]]) -> Tightness:
        """Return what shows that the boxes of these ids are tight, given the ids that each instance mask lists."""
        ids = set(boxed)
        if not all(map(ids.issubset, masks)):
            return Tightness.NOTHING
        if ids <= self._described:
            return Tightness.OBJECT_INFO
        return Tightness.NOTHING if self._described else Tightness.VERSION


def is_tight(tightness: Tightness, metadata: JsonObject) -> bool:
    """Whether the boxes of a run with this metadata.json are tight, given the least that any capture shows."""
    if metadata.get(PIPELINES_KEY):
        return False  # a step may have widened them
    is_old = _BEFORE_PARENT_BOXES.match(str(metadata.get("perceptionVersion")))
    return tightness >= (Tightness.VERSION if is_old else Tightness.OBJECT_INFO)


def with_relatives(objects: Iterable[JsonObject], hierarchy: Sequence[Mapping[str, Any]]) -> list[JsonObject]:
    """Return the objects of an object info record with the parents and children that a `hierarchy` value lists."""
    children = {each["instance_id"]: each["children"] or [] for each in hierarchy}
    parents = {child: parent for parent, own in children.items() for child in own}
    identified = ((each[INSTANCE_ID.key], each) for each in objects)
    return [each | {PARENT: parents.get(id_, _NO_PARENT), CHILDREN: children.get(id_, [])} for id_, each in identified]
