"""What a keypoint column's template says about its joints."""

import re
from collections.abc import Mapping
from typing import Any

from gtpipe.perception.schema import Column

_SIDES = {"left": "right", "right": "left", "l": "r", "r": "l"}
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_SIDE = re.compile(r"left|right|(?<![a-z])[lr](?![a-z])")


def joint_names(column: Column) -> dict[int, str]:
    """By index, in ascending order."""
    joints = column.details.get("template", {}).get("keypoints", ())
    return dict(sorted((joint["index"], str(joint.get("label"))) for joint in joints))


def bones(column: Column) -> list[tuple[int, int]]:
    """Pairs of joints' indices."""
    return [(bone.get("joint1"), bone.get("joint2")) for bone in column.details.get("template", {}).get("skeleton", ())]


def mirror_partners(template: Mapping[str, Any]) -> dict[int, int]:
    """For each keypoint's index, that of the one whose name has the other side."""
    joints = template.get("keypoints", ())
    indices = {_WORD_START.sub(" ", str(joint.get("label"))).casefold(): joint["index"] for joint in joints}
    return {index: indices.get(_SIDE.sub(lambda side: _SIDES[side[0]], name), index) for name, index in indices.items()}
