"""The joints of a keypoint column: their names, their bones, and which of them swap in a mirror."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from gtpipe.perception.labels.objects import VISIBLE, Objects
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column

PAIRS = "pairs"
"""A template's key for the joints that the user said swap in a mirror: names, or indices where it has no names."""

_Words = tuple[str, ...]

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+")
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}
# Front, fore, rear, back, hind, top, upper and middle, as in wheel_FL or paw_LH.
_PLACE = "[frbhtum]"
_LIMB = "(?:ank|arm|calf|clav|collar|ear|elb|eye|finger|foot|fore|hand|heel|hip|kne|leg|paw|sho|thigh|thumb|toe|wri)"
_SIDES_IN_A_WORD = [
    re.compile("^([lr])$"),
    re.compile(f"^([lr])(?:{_PLACE}$|(?:up|upper|low|lower|big|small)?{_LIMB})"),
    re.compile(f"^(?:{_PLACE}|{_LIMB}[a-z]*)([lr])$"),
]
_MIDDLE = re.compile(
    "back|base|belly|bottom|cent(er|re)|chest|chin|front|head|mid(dle)?|mouth|neck|nose|pelvis|rear|root|snout|spine"
    "|tail|thorax|throat|tip|top|torso|waist|withers"
)


class Joints:
    """A column's joints as trainers count them: from 0, in the order of their indices. Without a template, none."""

    def __init__(self, column: Column) -> None:
        self.column, named = column, joint_names(column)
        self.names = list(named.values())
        self._indices = np.array(list(named), np.int64)
        places = {index: place for place, index in enumerate(named)}
        self.bones = [(places[one], places[other]) for one, other in bones(column) if {one, other} <= places.keys()]
        partners = mirror_partners(column.details.get("template", {}))
        self.partners = [places[partners.get(index, index)] for index in named]

    def of(self, objects: Objects, keys: Array, size: tuple[int, int] | None = None) -> Array:
        """(N, joints, 3): x, y and the state of every joint of the objects that have these keys.

        A joint is zeros if it is not labelled, or lies outside an image of that height and width.
        """
        points = objects.inner("points")
        index, x, y, state = (points[name] for name in ("index", "x", "y", "state"))
        height, width = size or (np.inf, np.inf)
        is_inside = (x >= 0) & (x <= width) & (y >= 0) & (y <= height)
        kept = is_inside & (state >= 1) & (state <= VISIBLE) & np.isin(index, self._indices)
        # The extra row is for the keys that no object has, whose position is -1.
        table = np.zeros((len(objects.items) + 1, len(self.names), 3))
        table[points.owners[kept], np.searchsorted(self._indices, index[kept])] = np.stack([x, y, state], axis=1)[kept]
        found: Array = table[objects.find(keys)]
        return found


def joint_names(column: Column) -> dict[int, str]:
    """The name of each joint by its index, in ascending order."""
    return _names(column.details.get("template", {}))


def bones(column: Column) -> list[tuple[int, int]]:
    """The pairs of joint indices that a skeleton connects."""
    return [(bone.get("joint1"), bone.get("joint2")) for bone in column.details.get("template", {}).get("skeleton", ())]


def mirror_partners(template: Mapping[str, Any]) -> dict[int, int]:
    """For each joint's index, that of the joint on the other side, or else its own."""
    names, given = _names(template), _given_partners(template)
    words = {index: _words(name) for index, name in names.items() if index not in given}
    indices = {name: index for index, name in words.items()}
    found = {index: indices.get(_mirrored(name, indices), index) for index, name in words.items()}
    return {index: other if found[other] == index else index for index, other in found.items()} | given


def unsure_joints(template: Mapping[str, Any]) -> list[str]:
    """The joints that have no partner, though their names suggest one or say nothing of sides."""
    if PAIRS in template:
        return []
    names, partners = _names(template), mirror_partners(template)
    single = {index: _words(name) for index, name in names.items() if partners[index] == index}
    has_pairs = len(single) < len(names)
    twins = Counter(map(_without_sides, single.values()))

    def is_unsure(words: _Words) -> bool:
        if any(word in _OTHER_SIDE for word in words):
            return True
        is_central = any(map(_MIDDLE.fullmatch, words))
        return not is_central and (twins[_without_sides(words)] > 1 or (not has_pairs and len(names) > 1))

    return [names[index] for index, words in single.items() if is_unsure(words)]


def _names(template: Mapping[str, Any]) -> dict[int, str]:
    return dict(sorted((joint["index"], str(joint.get("label"))) for joint in template.get("keypoints", ())))


def _given_partners(template: Mapping[str, Any]) -> dict[int, int]:
    indices = {name: index for index, name in _names(template).items()}
    partners: dict[int, int] = {}
    for pair in template.get(PAIRS, ()):
        one, other = (joint if isinstance(joint, int) else indices.get(joint) for joint in pair)
        if one is not None and other is not None:
            partners |= {one: other, other: one}
    return partners


def _words(name: str) -> _Words:
    return tuple(word.casefold() for word in _WORD.findall(name))


def _without_sides(words: _Words) -> str:
    """A form that is equal for names that differ only in a number, or in an l for an r."""
    return re.sub(r"\d+", "", " ".join(words)).replace("r", "l")


def _mirrored(words: _Words, known: Collection[_Words]) -> _Words:
    """The known name of the other side, if there is just one."""
    spelled_out = tuple(re.sub("left|right", lambda side: _OTHER_SIDE[side[0]], word) for word in words)
    if spelled_out != words:
        return spelled_out
    # An R may also mean "rear", so letters are changed one at a time.
    candidates = {name for name in _with_one_side_changed(words) if name in known}
    return candidates.pop() if len(candidates) == 1 else words


def _with_one_side_changed(words: _Words) -> Iterator[_Words]:
    for at, word in enumerate(words):
        for pattern in _SIDES_IN_A_WORD:
            if side := pattern.search(word):
                changed = word[: side.start(1)] + _OTHER_SIDE[side[1]] + word[side.end(1) :]
                yield *words[:at], changed, *words[at + 1 :]
