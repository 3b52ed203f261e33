"""Keypoints of several sources in one column. Joints are matched by name."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from gtpipe.perception.model.schema import Column

_NOT_LABELLED = {"x": 0.0, "y": 0.0, "state": 0}


def can_share(one: Column, other: Column) -> bool:
    """Whether the joints of one column are all among the other's. Joints without names match only their like."""
    first, second = _joints(one), _joints(other)
    if first == second:
        return True
    names = [set(_indices(joints)) for joints in (first, second)]
    are_distinct = all(0 < len(own) == len(joints) for own, joints in zip(names, (first, second), strict=True))
    return are_distinct and (names[0] <= names[1] or names[0] >= names[1])


def joined_template(held: Column, own: Column) -> dict[str, Any]:
    """Append to the keypoint template of `held` the joints, bones and mirror pairs that only `own` has."""
    template = dict(held.details["template"])
    if pairs := own.details["template"].get("pairs"):
        spelling = {_letters(str(name)): name for _, name in _joints(held)}
        paired = {name for pair in template.get("pairs", ()) for name in pair}
        pairs = [[spelling.get(_letters(str(name)), name) for name in pair] for pair in pairs]
        template["pairs"] = [*template.get("pairs", ()), *filter(paired.isdisjoint, pairs)]
    if _joints(held) == _joints(own):
        return template
    known, top = _indices(_joints(held)), max(index for index, _ in _joints(held))
    further = [joint for joint in own.details["template"]["keypoints"] if _letters(joint["label"]) not in known]
    added = {joint["index"]: index for index, joint in enumerate(further, top + 1)}
    moved = {index: known.get(name, added.get(index)) for name, index in _indices(_joints(own)).items()}
    template["keypoints"] = [*template["keypoints"], *(joint | {"index": added[joint["index"]]} for joint in further)]
    bones = [
        bone | {end: moved[bone[end]] for end in ("joint1", "joint2")}
        for bone in own.details["template"].get("skeleton", ())
        if (ends := {bone.get("joint1"), bone.get("joint2")}) <= moved.keys() and not ends.isdisjoint(added)
    ]
    return template | ({"skeleton": [*template.get("skeleton", ()), *bones]} if bones else {})


def joint_sources(merged: Column, own: Column) -> dict[int, int | None]:
    """Map each merged joint's index to its index in `own`, or None. Empty if the points of `own` need no change."""
    if _joints(merged) == _joints(own):
        return {}
    indices = _indices(_joints(own))
    sources = {index: indices.get(name) for name, index in _indices(_joints(merged)).items()}
    return {} if all(new == old for new, old in sources.items()) else sources


def with_merged_joints(lists: pa.Array, sources: Mapping[int, int | None]) -> pa.Array:
    """Rewrite each object's points for the merged joints. A joint that its source lacks is not labelled."""
    rows = lists.to_pylist()
    for record in (record for row in rows for record in row or () if record["points"]):
        points = {point["index"]: point for point in record["points"]}
        record["points"] = [
            (_NOT_LABELLED if old is None else points.get(old, _NOT_LABELLED)) | {"index": new}
            for new, old in sources.items()
        ]
    return pa.array(rows, lists.type)


def _joints(column: Column) -> list[tuple[Any, Any]]:
    """The index and the name of each joint in a column's template."""
    points = column.details.get("template", {}).get("keypoints")
    is_list = type(points) is list and all(type(point) is dict for point in points)
    return [(point.get("index"), point.get("label")) for point in points] if is_list else []


def _indices(joints: Sequence[tuple[Any, Any]]) -> dict[str, int]:
    return {_letters(name): index for index, name in joints if type(index) is int and type(name) is str}


def _letters(name: str) -> str:
    """A joint's name without letter case and separators, so that left_hip matches LeftHip."""
    return re.sub(r"[\W_]", "", name).casefold()
