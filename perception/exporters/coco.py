"""`--to coco`, and what it shares with `--to coco-panoptic`."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from gtpipe._version import __version__
from gtpipe.perception.exporters.common.base import Captured, File, TrainerFormat, Written
from gtpipe.perception.exporters.common.detections import Detection, Detections, Found, fraction
from gtpipe.perception.exporters.common.exporter import Export
from gtpipe.perception.exporters.common.frame import Frame
from gtpipe.perception.exporters.common.joints import Joints
from gtpipe.perception.exporters.common.options import Masks
from gtpipe.perception.exporters.common.outlines import Ring, joined
from gtpipe.perception.exporters.common.run_lengths import Region
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array

compact = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode
_START = '{"image_id":0,'
_VISIBILITY = "percent_visible", "percent_in_frame", "visibility_in_frame"
_MASKLESS = (
    "Objects with no segmentation, since their run has no mask for their class (--masks polygons leaves their "
    "captures out, and --masks none writes boxes alone)"
)


class CocoFormat(TrainerFormat):
    """A capture's details are its image's entry, and its annotations as JSON text, each beginning with _START."""

    takes: Sequence[str] = "pick", "jpeg"
    prefix: str
    categories: Sequence[Mapping[str, Any]]

    def prepare(self, export: Export) -> None:
        self.camera = self.columns.camera_of(self.choose_image())

    def image(self, frame: Frame) -> dict[str, Any]:
        name = self.add_image(frame, f"images/{frame.split}/{frame.stem}")
        assert frame.size
        entry = {"file_name": name, "width": frame.size[1], "height": frame.size[0], **frame.key}
        if self.camera and (camera := frame[self.camera]):
            entry["camera"] = {name: _finite(value) for name, value in camera.items()} | {"axes": self.camera.axes}
        return entry

    def conclude(self, captured: Captured) -> Iterable[File]:
        self._annotation_ids = itertools.count(1)
        for split in self.counts:
            yield f"annotations/{self.prefix}_{split}.json", map(str.encode, self._document(captured, split))

    def _document(self, captured: Captured, split: str) -> Iterator[str]:
        info = {"description": f"The split '{split}', exported by gtpipe {__version__}"}
        yield compact({"info": info, "licenses": [], "categories": self.categories})[:-1]
        yield ',\n"images":['
        yield from _listed(
            compact({"id": each.number, **each.details[0]}) for each in captured() if each.split == split
        )
        yield '],\n"annotations":['
        yield from _listed(self._annotations(each) for each in captured() if each.split == split and each.details[1])
        yield "]}\n"

    def _annotations(self, image: Written) -> str:
        ids = self._annotation_ids
        rests = image.details[1].split(_START)[1:]
        return "\n".join(f'{{"id":{next(ids)},"image_id":{image.number},{rest}' for rest in rests)


class Coco(CocoFormat, name="coco"):
    takes = "pick", "jpeg", "masks"
    prefix = "instances"

    def prepare(self, export: Export) -> None:
        super().prepare(export)
        with_masks = self.options.masks is not Masks.NONE
        stand_ins = (kinds.SEMANTIC,) if with_masks and self.options.masks else (kinds.KEYPOINTS, kinds.SEMANTIC)
        self._things = Detections(self.columns, 1, stand_ins, with_masks=with_masks)
        if with_masks and self.options.masks and not self._things.has_masks:
            raise self.columns.lack("an instance mask for --masks")
        self._masks = (self.options.masks or Masks.POLYGONS) if self._things.has_masks else Masks.NONE
        self._occlusion = self.columns.use_all(self.columns.beside_image(kinds.OCCLUSION))
        keypoints = self.columns.one(kinds.KEYPOINTS)
        self._joints = Joints(keypoints) if keypoints else None
        if self._joints and not self._joints.names:
            self.notes.append("Keypoints were left out: without annotation_definitions.json, their joints are unknown.")
            self._joints = None
        pose: dict[str, Any] = {}
        if self._joints:
            pose = {"keypoints": self._joints.names, "skeleton": [[a + 1, b + 1] for a, b in self._joints.bones]}
        classes = self._things.classes
        self.categories = [
            {"id": id_, "name": name, "supercategory": name, **pose} for name, id_ in classes.numbers.items()
        ]
        self.facts["classes"] = classes.to_json()

    def write(self, frame: Frame) -> Any:
        image, found = self.image(frame), self._things.of(frame)
        regions = {} if self._masks is Masks.NONE else found.regions()
        things = self._writable(frame, found, regions)
        frame.instance_ids = [thing.instance_id for thing in things]
        rings: Mapping[int, list[Ring]] = {}
        if self._masks is Masks.POLYGONS and found.pixels:
            rings = found.pixels.outlines(regions, through_pixels=False)
        occlusion, people = frame.by_id(self._occlusion), frame.by_id([self._joints.column] if self._joints else [])
        annotations = []
        for thing in things:
            entry = _annotation(thing, region := regions.get(thing.mask_id))
            if region and self._masks is Masks.RLE:
                entry["segmentation"] = {"size": frame.size, "counts": region.counts}
            elif region:
                entry["segmentation"] = [points.ravel().tolist() for points in _polygons(rings[thing.mask_id])]
            if self._joints and frame.size:
                points = self._joints.of(people.get(thing.instance_id), frame.size)
                entry["keypoints"] = list(itertools.chain.from_iterable(points))
                entry["num_keypoints"] = sum(state > 0 for _, _, state in points)
            if seen := occlusion.get(thing.instance_id):
                entry |= {name: fraction(seen, name) for name in _VISIBILITY}
            annotations.append(entry)
        return image, compact(annotations)[1:-1]

    def _writable(self, frame: Frame, found: Found, regions: Mapping[int, Region]) -> list[Detection]:
        """Each has a mask, unless none was asked for and its run paints no such object."""
        if self._masks is Masks.NONE:
            return found.things
        unpainted = [
            thing
            for thing in found.things
            if not (thing.mask_id in regions or self.options.masks or self._things.masks.paints(frame, thing.label))
        ]
        frame.losses[_MASKLESS] += len(unpainted)
        excused = {*regions, *(thing.mask_id for thing in unpainted)}
        return found.masked(frame, excused, " (--masks none writes boxes alone)")


def _annotation(thing: Detection, region: Region | None) -> dict[str, Any]:
    area = region.area if region else thing.box[2] * thing.box[3]
    entry = {"image_id": 0, "category_id": thing.number, "bbox": thing.box, "area": area, "iscrowd": 0}
    return entry if thing.instance_id is None else entry | {"instance_id": thing.instance_id}


def _polygons(rings: Sequence[Ring]) -> list[Array]:
    """Readers unite an object's polygons, so a hole lasts only as a part of the ring around it."""
    return [joined(rings)] if any(ring.is_hole for ring in rings) else [ring.points for ring in rings]


def _listed(texts: Iterable[str]) -> Iterator[str]:
    return (f"{',' if place else ''}\n{text}" for place, text in enumerate(texts))


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
