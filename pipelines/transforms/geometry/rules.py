"""The registry of rules: how each kind of column follows a warp. A kind that has none cannot be moved.

To add a kind, declare it in `perception/model/kinds.py` and give it a line in `RULES`. `pixel_rule` makes a rule from a
function that samples a tensor, and `record_rule` from one that moves records. That function may live in a file of its
own.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

from gtpipe.errors import DataError, PipelineError
from gtpipe.perception.labels.objects import Objects
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.perception.model.tensor_column import TensorColumn
from gtpipe.perception.views import side_files
from gtpipe.pipelines.trace import Entry, Flow, Host
from gtpipe.pipelines.trace.host import ObjectLists
from gtpipe.pipelines.transforms.geometry import pixel_rules, record_rules
from gtpipe.pipelines.transforms.geometry.pixel_rules import pixel_rule
from gtpipe.pipelines.transforms.geometry.record_rules import record_rule
from gtpipe.pipelines.transforms.geometry.resampler import Resampler
from gtpipe.pipelines.transforms.geometry.warp import Warp
from gtpipe.pipelines.transforms.geometry.warp_chain import Rule

_IMAGE_SUFFIXES = ".png", ".jpg", ".jpeg", ".exr", ".tga", ".tif", ".tiff", ".bmp"
UNCHANGED = *kinds.KEYS, *kinds.SCALARS, kinds.JSON, kinds.HIERARCHY
"""The kinds that no warp changes. `metrics` and `extras` describe the frame as it was rendered."""


def _files(flow: Flow, entry: Entry, warp: Warp) -> Entry:
    """Leave files as they are, unless one is an image of the frame. Older datasets do not declare that."""
    remedy = f"Name '{entry.column.name}' in this step's 'leave', or leave it out with 'keep'."
    if images := entry.column.details.get(kinds.FRAME_IMAGES):
        raise PipelineError(f"It holds the images of {', '.join(map(repr, images))}, which are files. {remedy}")
    if images is not None:
        return entry

    def checked(archives: TensorColumn, moves: Array) -> TensorColumn:
        for archive in filter(None, itertools.compress(archives, moves)):
            for name in side_files.unpacked(archive.read()):
                if name.casefold().endswith(_IMAGE_SUFFIXES):
                    raise DataError(f"A geometric step cannot move its image {name}. {remedy}")
        return archives

    return dataclasses.replace(entry, value=Host(checked, entry.value, warp.moves))


def detections(move: Callable[[Column, Host, Any], Host]) -> Rule:
    """Make the rule for a model's boxes from what moves 2D boxes. Those that leave the frame are removed at once."""

    def in_frame(boxes: Objects, moves: Array) -> Objects:
        return boxes.take(~(moves[boxes.owners] & ((boxes["width"] <= 0) | (boxes["height"] <= 0))))

    def rule(flow: Flow, entry: Entry, warp: Warp) -> Entry:
        moved = move(entry.column, flow.records(entry.column.name), warp)
        return Entry(entry.column, ObjectLists(Host(in_frame, moved.as_objects, warp.moves)))

    return rule


def _unchanged(flow: Flow, entry: Entry, warp: Warp) -> Entry:
    return entry


RULES: dict[kinds.Kind, Rule] = {
    **dict.fromkeys(kinds.IMAGES, pixel_rule(Resampler.bilinear)),
    **dict.fromkeys((kinds.INSTANCE, kinds.SEMANTIC, kinds.DEPTH, kinds.RANGE), pixel_rule(Resampler.nearest)),
    **dict.fromkeys((kinds.NORMAL, kinds.POSITION, kinds.SCENE_FLOW), pixel_rule(pixel_rules.vectors)),
    kinds.FLOW: pixel_rule(pixel_rules.motion),
    kinds.MAP: pixel_rule(pixel_rules.maps),
    **dict.fromkeys((kinds.BOXES2D, kinds.CROWDS), record_rule(record_rules.boxes2d)),
    kinds.DETECTIONS: detections(record_rules.boxes2d),
    kinds.ATTRIBUTES: record_rule(record_rules.attributes),
    kinds.BOXES3D: record_rules.boxes3d,
    kinds.KEYPOINTS: record_rule(record_rules.keypoints),
    kinds.INSTANCES: record_rule(record_rules.instances),
    kinds.OCCLUSION: record_rule(record_rules.occlusion),
    kinds.CAMERA: record_rule(record_rules.camera),
    kinds.FILES: _files,
    **dict.fromkeys(UNCHANGED, _unchanged),
}
