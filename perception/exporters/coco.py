"""`--to coco`, and what it shares with `--to coco-panoptic`."""

import itertools
import json
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from gtpipe._version import __version__
from gtpipe.perception.exporters.common import rle
from gtpipe.perception.exporters.common.exporter import Export, File
from gtpipe.perception.exporters.common.polygons import Ring, joined, outlines
from gtpipe.perception.exporters.common.trainer_format import Captured, Frame, TrainerFormat, Written
from gtpipe.perception.labels.boxes import Detection, Detections
from gtpipe.perception.labels.detections import Detector
from gtpipe.perception.labels.skeletons import Joints
from gtpipe.perception.model import kinds

compact = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode
_START = '{"image_id":0,'
_MASKLESS = (
    "Objects with no segmentation, since their run has no mask for their class (--masks polygons leaves their "
    "captures out, and --masks none writes boxes alone)"
)


class CocoFormat(TrainerFormat):
    """A format with COCO's JSON file for each split.

    `write` returns a capture's image entry, and its annotations as a JSON string, each beginning with _START. That
    lets `conclude` fill in the ids, which are known only then, without parsing them again.
    """

    prefix: str
    categories: Sequence[Mapping[str, Any]]

    def prepare(self, export: Export) -> None:
        self.camera = self.chooser.camera_of(self.choose_image())

    def image(self, frame: Frame) -> dict[str, Any]:
        """Add the capture's image, and return its entry."""
        name = self.add_image(frame, f"images/{frame.split}/{frame.stem}")
        entry = {"file_name": name, "width": frame.size[1], "height": frame.size[0], **frame.key}
        if self.camera and (camera := frame[self.camera]):
            entry["camera"] = {name: _finite(value) for name, value in camera.items()} | {"axes": self.camera.axes}
        return entry

    def conclude(self, captured: Captured) -> Iterable[File]:
        ids = itertools.count(1)
        for split in self.counts:
            yield f"annotations/{self.prefix}_{split}.json", map(str.encode, self._document(captured, split, ids))

    def _document(self, captured: Captured, split: str, ids: Iterator[int]) -> Iterator[str]:
        """The parts of a split's file. `ids` numbers its annotations."""
        info = {"description": f"The split '{split}', exported by gtpipe {__version__}"}
        images = (compact({"id": each.number, **each.details[0]}) for each in captured() if each.split == split)
        annotations = (_with_ids(each, ids) for each in captured() if each.split == split and each.details[1])
        yield compact({"info": info, "licenses": [], "categories": self.categories})[:-1]
        yield from _member("images", images)
        yield from _member("annotations", annotations)
        yield "}\n"


class Coco(CocoFormat):
    """Boxes, with masks, keypoints and visibility where the source has them."""

    takes = "pick", "jpeg", "masks"
    prefix = "instances"

    def prepare(self, export: Export) -> None:
        super().prepare(export)
        asked = self.options.masks
        self._needs_masks = asked in ("polygons", "rle")
        self._detector = Detector(self.chooser, 1, with_masks=asked != "none", needs_masks=self._needs_masks)
        if self._needs_masks and not self._detector.has_masks:
            raise self.chooser.lack("an instance or a semantic mask for --masks")
        self._masks = (asked or "polygons") if self._detector.has_masks else "none"
        self._occlusion = self.chooser.use_all(self.chooser.beside_image(kinds.OCCLUSION))
        keypoints = self.chooser.one(kinds.KEYPOINTS)
        self._joints, pose = None, {}
        if keypoints and (joints := Joints(keypoints)).names:
            self._joints = joints
            pose = {"keypoints": joints.names, "skeleton": [[a + 1, b + 1] for a, b in joints.bones]}
        elif keypoints:
            self.notes.append("Keypoints were left out: without annotation_definitions.json, their joints are unknown.")
        classes = self._detector.classes
        self.categories = [
            {"id": id_, "name": name, "supercategory": name, **pose} for name, id_ in classes.numbers.items()
        ]
        self.facts["classes"] = classes.to_json()

    def write(self, frame: Frame) -> Any:
        image, found = self.image(frame), frame.detections(self._detector)
        segmentations = self._segmentations(found)
        objects = self._writable(frame, found, segmentations)
        frame.instance_ids = [each.instance_id for each in objects]
        visibility, keypoints = frame.visibility(self._occlusion), self._keypoints(frame, found)
        annotations = []
        for each in objects:
            area, segmentation = segmentations.get(each.mask_id, (each.box[2] * each.box[3], None))
            entry = {"image_id": 0, "category_id": each.number, "bbox": each.box, "area": area, "iscrowd": 0}
            if each.instance_id is not None:
                entry["instance_id"] = each.instance_id
            if segmentation:
                entry["segmentation"] = segmentation
            annotations.append(entry | keypoints.get(each.instance_id, {}) | visibility.get(each.instance_id, {}))
        # msgspec writes floats several times as fast as `compact`.
        return image, msgspec.json.encode(annotations)[1:-1].decode()

    def _writable(self, frame: Frame, found: Detections, painted: Collection[int]) -> list[Detection]:
        """The objects to write. Unless masks were asked for, one whose class no mask of its run paints needs none."""
        if self._masks == "none":
            return list(found)
        unpainted = [] if self._needs_masks else [each for each in found if each.mask_id not in painted]
        excused = [each.mask_id for each in unpainted if not self._detector.masks.paint(frame.key["run"], each.label)]
        frame.losses[_MASKLESS] += len(excused)
        return frame.masked(found, {*painted, *excused}, " (--masks none writes boxes alone)")

    def _segmentations(self, found: Detections) -> dict[int, tuple[int, Any]]:
        """The area and the segmentation of each object that has a pixel, by its `mask_id`."""
        if self._masks == "none" or not (mask := found.mask(0)):
            return {}
        ids = found.mask_ids.tolist()
        if self._masks == "polygons":
            traced = outlines(mask, ids, through_pixels=False)
            return {id_: (sum(ring.area for ring in rings), _polygons(rings)) for id_, rings in traced.items()}
        encoded = (pair for layer, own in mask.layers(ids) for pair in rle.encode(layer, own).items())
        return {id_: (area, {"size": mask.ids.shape, "counts": counts}) for id_, (area, counts) in encoded}

    def _keypoints(self, frame: Frame, found: Detections) -> dict[int | None, dict[str, Any]]:
        """The keypoint fields of each object's annotation, by instance id."""
        if not self._joints:
            return {}
        points = self._joints.of(frame.objects(self._joints.column), found.keys, frame.size)
        return {
            each.instance_id: {
                "keypoints": [number for x, y, state in own for number in (x, y, int(state))],
                "num_keypoints": sum(state > 0 for _, _, state in own),
            }
            for each, own in zip(found, points.tolist(), strict=True)
        }


def _polygons(rings: Sequence[Ring]) -> list[list[int]]:
    """An object's polygons. Readers unite them, so a hole lasts only as a part of the ring around it."""
    parts = [joined(rings)] if any(ring.area < 0 for ring in rings) else [ring.points for ring in rings]
    return [points.ravel().tolist() for points in parts]


def _with_ids(image: Written, ids: Iterator[int]) -> str:
    """An image's annotations, one on each line, with their ids and the image's."""
    rests = image.details[1].split(_START)[1:]
    return "\n".join(f'{{"id":{next(ids)},"image_id":{image.number},{rest}' for rest in rests)


def _member(name: str, items: Iterable[str]) -> Iterator[str]:
    """A further member of a JSON object: a list with one item on each line."""
    yield f',\n"{name}":['
    yield from (f"{',' if place else ''}\n{item}" for place, item in enumerate(items))
    yield "]"


def _finite(value: Any) -> Any:
    """The value with null for each number that JSON cannot hold."""
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
