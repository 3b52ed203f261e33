"""Steps on keypoints."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe._integers import ceil_div
from gtpipe.errors import DataError, PipelineError
from gtpipe.perception.labels.keys import object_keys
from gtpipe.perception.labels.objects import VISIBLE, Objects
from gtpipe.perception.labels.records import RecordLists
from gtpipe.perception.labels.skeletons import PAIRS, joint_names
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column, match_name
from gtpipe.pipelines.steps.declaration import OUTPUT_HELP, BuiltInStep, setting, side
from gtpipe.pipelines.trace import (
    NOTHING,
    Entry,
    Flow,
    Host,
    fed,
    write_pixels,
)
from gtpipe.pipelines.transforms.geometry.resampler import common_length

_INPUT_HELP = "The keypoints. By default, the only column of them."
_PAIRED = "eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle"
COCO_JOINTS = "nose", *(f"{side}_{joint}" for joint in _PAIRED for side in ("left", "right"))
_COCO_BONES = (
    *((15, 13), (13, 11), (16, 14), (14, 12), (11, 12), (5, 11), (6, 12), (5, 6), (5, 7), (6, 8)),
    *((7, 9), (8, 10), (1, 2), (0, 1), (0, 2), (1, 3), (2, 4), (3, 5), (4, 6)),
)
_NOWHERE = -1e9


def _joints(column: Column) -> list[dict[str, Any]]:
    if not (joints := column.details.get("template", {}).get("keypoints")):
        raise PipelineError(f"The joints of '{column.name}' have no names. They come from annotation_definitions.json.")
    return list(joints)


def _letters(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name)).casefold()


def declare_pairs(flow: Flow, pairs: Sequence[Sequence[str | int]]) -> None:
    """Note which joints swap in a mirror, in the template of each column that has them. Exports read it there."""
    columns, unused = flow.of_kind(kinds.KEYPOINTS), list(pairs)
    for column in columns:
        names, template = joint_names(column), column.details.get("template", {})
        found = [(pair, [_joint_called(joint, names) for joint in pair]) for pair in pairs]
        own = [joints for _, joints in found if None not in joints]
        unused = [pair for pair, joints in found if None in joints and pair in unused]
        if own or not pairs:
            paired = {joint for joints in own for joint in joints}
            template = {**template, PAIRS: [*filter(paired.isdisjoint, template.get(PAIRS, ())), *own]}
            flow.redeclare(column.name, details={**column.details, "template": template})
    if columns and unused:
        known = ", ".join(dict.fromkeys(name for column in columns for name in joint_names(column).values()))
        hint = f"The joints are {known:.300}." if known else "They have no names, so give their indices."
        raise PipelineError(f"'pairs' has {list(unused[0])}, but no keypoints have both of these joints. {hint}")


def _joint_called(joint: str | int, names: Mapping[int, str]) -> str | int | None:
    """Its name, or its index where no name is its own."""
    known = list(names.values())
    if isinstance(joint, str):
        return match_name(joint, known)
    if joint not in names:
        return None if names or joint < 0 else joint
    return names[joint] if known.count(names[joint]) == 1 else joint


class CocoKeypoints(BuiltInStep, name="coco_keypoints"):
    """Convert keypoints to COCO's 17 joints, in COCO's order and with its skeleton.

    Joints are found by name, and others, such as Unity's `neck`, are dropped.
    """

    input: str | None = setting(_INPUT_HELP, default=None)
    output: str | None = setting(OUTPUT_HELP, default=None)

    def apply(self, flow: Flow) -> None:
        column = flow.pick(self.input, kinds.KEYPOINTS)
        by_name = {_letters(joint.get("label")): joint for joint in _joints(column)}
        if missing := [name for name in COCO_JOINTS if _letters(name) not in by_name]:
            raise PipelineError(f"'{column.name}' has no joint named {', '.join(missing)}. Use Unity's Coco template.")
        joints = [by_name[_letters(name)] for name in COCO_JOINTS]
        template = {key: value for key, value in column.details["template"].items() if key != PAIRS} | {
            "templateName": "COCO 17",
            "keypoints": [joint | {"label": COCO_JOINTS[at], "index": at} for at, joint in enumerate(joints)],
            "skeleton": [{"joint1": one, "joint2": other, "color": [255] * 4} for one, other in _COCO_BONES],
        }
        name = flow.output_name(self.output, column.name)
        value = Host(_reordered, flow.records(column.name), indices=[joint["index"] for joint in joints])
        result = dataclasses.replace(column, name=name, details={**column.details, "template": template})
        flow.put(Entry(result if name == column.name else dataclasses.replace(result, derived_from=column.name), value))


def _reordered(lists: pa.ListArray, indices: Sequence[int]) -> pa.ListArray:
    objects = Objects.of(lists)
    points = objects.inner("points")
    owners = np.unique(points.owners)
    keys = pa.array(object_keys(points.owners, points["index"]))
    found = pc.index_in(object_keys(owners[:, None], np.asarray(indices)).ravel(), keys)
    if found.null_count:
        raise DataError("An object lacks a keypoint that its template has.")
    offsets = np.searchsorted(owners, np.arange(len(points.offsets))) * len(indices)
    chosen = RecordLists(points.items.take(found), offsets, points.is_null)
    renumbered = chosen.with_fields(index=np.tile(np.arange(len(indices)), len(owners)))
    return objects.with_fields(points=renumbered.to_arrow()).to_arrow()


class KeypointHeatmaps(BuiltInStep, name="keypoint_heatmaps"):
    """Make one heatmap for each joint, Float (J, H / stride, W / stride), as the target of a keypoint model.

    Each has a Gaussian of height 1 wherever an object has that joint; where two overlap, the higher counts. Put this
    step after geometric steps and filters, which its result cannot follow.
    """

    input: str | None = setting(_INPUT_HELP, default=None)
    output: str = setting("The column to write.", default="heatmaps")
    sigma: float = setting("The standard deviation, in the heatmap's pixels.", default=2.0, least=0.01, most=1e4)
    stride: int = side("Pixels of the frame to one of the heatmap. Its size is rounded up.", default=1)
    hidden: bool = setting("Also mark the joints that are in the frame but hidden.", default=True)

    def apply(self, flow: Flow) -> None:
        column = flow.pick(self.input, kinds.KEYPOINTS)
        size = flow.frame_size(column)
        count = 1 + max(joint["index"] for joint in _joints(column))
        places = Host(self._places, flow.objects(column.name), count=count)
        bells = []
        for axis, length in enumerate((size.width, size.height)):
            centres = Host(self._centres, size.values, axis=axis)
            along = NOTHING if flow.lacks(column.name) else Host(np.take, places, indices=axis, axis=3)
            at = fed(along, [None, count])
            grid = fed(centres, [length and ceil_div(length, self.stride)])
            offsets = grid - at[..., None]
            bells.append((offsets * offsets * (-0.5 / self.sigma**2)).exp().apply("unsqueeze", [2 + axis]))
        name = flow.output_name(self.output)
        result = Column(name, kinds.TENSOR, dims=kinds.CHANNELS_FIRST, objects=column.name)
        heatmaps = (bells[0] * bells[1]).apply("reduce_max", [0], False)
        write_pixels(flow, heatmaps, dataclasses.replace(result, camera=column.camera, derived_from=column.name), None)

    def _centres(self, sizes: Array, axis: int) -> Array:
        return np.tile(np.arange(np.ceil(common_length(sizes, axis) / self.stride)) + 0.5, (len(sizes), 1))

    def _places(self, objects: Objects, count: int) -> Array:
        """(N, objects, joints, 2), in the heatmap's pixels."""
        points = objects.inner("points")
        least_state = 1 if self.hidden else VISIBLE
        points = points.take((points["state"] >= least_state) & (points["index"] >= 0) & (points["index"] < count))
        places = np.full((len(objects.is_null), max(1, objects.lengths.max()), count, 2), _NOWHERE)
        captures, ranks = (each[points.owners] for each in objects.places)
        places[captures, ranks, points["index"].astype(int)] = np.stack([points["x"], points["y"]], 1) / self.stride
        return places
