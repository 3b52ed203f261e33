"""`--to coco`, and what it shares with `--to coco-panoptic`."""

import itertools
import json
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from gtpipe._version import __version__
from gtpipe.errors import ArgumentError
from gtpipe.perception.exporters.common import rle
from gtpipe.perception.exporters.common.exporter import Export, File
from gtpipe.perception.exporters.common.polygons import Ring, joined, outlines
from gtpipe.perception.exporters.common.trainer_format import Captured, Frame, TrainerFormat, Written
from gtpipe.perception.labels.boxes import Detection, Detections, crowds_in
from gtpipe.perception.labels.detections import Detector
from gtpipe.perception.labels.skeletons import Joints
from gtpipe.perception.model import kinds
from gtpipe.perception.model.provenance import drawn_runs

compact = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode
_START = b'{"image_id":0,'
_MASKLESS = (
    "Objects with no segmentation, since their run has no mask for them (`masks='polygons'` leaves their "
    "captures out, and `masks='none'` writes boxes alone)"
)


class CocoFormat(TrainerFormat):
    """A format with COCO's JSON file for each split.

    `write` returns a capture's image entry, and attaches its annotations as JSON, each beginning with _START. That
    lets `conclude` fill in the ids, which are known only then, without parsing them again.
    """

    is_2d = True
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
            yield f"annotations/{self.prefix}_{split}.json", self._document(captured, split, ids)

    def _document(self, captured: Captured, split: str, ids: Iterator[int]) -> Iterator[bytes]:
        """The parts of a split's file. `ids` numbers its annotations."""
        info = {"description": f"The split '{split}', exported by gtpipe {__version__}"}
        images = (compact({"id": each.number, **each.details}).encode() for each in captured() if each.split == split)
        annotations = (_with_ids(each, ids) for each in captured() if each.split == split and each.attachment)
        yield compact({"info": info, "licenses": [], "categories": self.categories})[:-1].encode()
        yield from _member("images", images)
        yield from _member("annotations", annotations)
        yield b"}\n"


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
            raise self.chooser.lack("an instance or a semantic mask for `masks=`")
        self.seldom_read = self._detector.seldom_read
        self._masks = (asked or "polygons") if self._detector.has_masks else "none"
        if self._masks != "none" and not asked:
            self._check_every_run_has_masks(export)
        self._occlusion = self.chooser.use_all(self.chooser.beside_image(kinds.OCCLUSION))
        self._crowds = self.chooser.use_all(self.chooser.beside_image(kinds.CROWDS))
        self._drawn_runs = drawn_runs(export.provenance)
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

    def _check_every_run_has_masks(self, export: Export) -> None:
        """Raise for a merge in which only some runs have masks, since trainers need them of all objects or of none."""
        used = [column for column in export.schema.values() if column.name in self.chooser.used]
        for run, lacking in self.chooser.lacking.items():
            own = {column.kind for column in used if column.name not in lacking}
            # A semantic mask gives a run its objects only if nothing else does.
            if kinds.INSTANCE in own or own.isdisjoint([kinds.BOXES2D, kinds.KEYPOINTS]):
                continue
            raise ArgumentError(
                f"The run '{run}' has no masks and other runs do, so only some objects would have a segmentation. "
                "Pass `masks='none'` for the boxes of all runs, or `masks='polygons'` to skip captures without masks."
            )

    def write(self, frame: Frame) -> Any:
        image, found = self.image(frame), frame.detections(self._detector)
        segmentations = self._segmentations(found, as_rle=self._masks == "rle")
        objects = self._writable(frame, found, segmentations)
        crowds = self._crowds_in(frame, found)
        frame.instance_ids = [each.instance_id for each in objects] + [each["instance_id"] for each in crowds]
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
        frame.attachment = msgspec.json.encode(annotations + crowds)[1:-1]
        return image

    def _crowds_in(self, frame: Frame, found: Detections) -> list[dict[str, Any]]:
        """The annotations of a capture's crowds. COCO always gives their masks as RLE."""
        if not self._crowds:
            return []
        crowds = crowds_in(found.search, self._crowds, frame.size)
        masks, keypoints = self._segmentations(crowds, as_rle=True), self._keypoints(frame, crowds)
        annotations = []
        for each in crowds:
            area, segmentation = masks.get(each.mask_id, (each.box[2] * each.box[3], None))
            entry = {"image_id": 0, "category_id": each.number, "bbox": each.box, "area": area, "iscrowd": 1}
            entry |= {"instance_id": each.instance_id} | ({"segmentation": segmentation} if segmentation else {})
            annotations.append(entry | keypoints.get(each.instance_id, {}))
        return annotations

    def _writable(self, frame: Frame, found: Detections, painted: Collection[int]) -> list[Detection]:
        """The objects to write. Unless masks were asked for, one whose class no mask of its run paints needs none."""
        if self._masks == "none":
            return list(found)
        unpainted = [] if self._needs_masks else [each for each in found if each.mask_id not in painted]
        run = frame.key["run"]
        if run in self._drawn_runs:  # any object may have been given a box alone
            excused = [each.mask_id for each in unpainted if each.visible_pixels != 0]
        else:
            excused = [each.mask_id for each in unpainted if not self._detector.masks.paint(run, each.label)]
        frame.losses[_MASKLESS] += len(excused)
        return frame.masked(found, {*painted, *excused}, " (`masks='none'` writes boxes alone)")

    def _segmentations(self, found: Detections, as_rle: bool) -> dict[int, tuple[int, Any]]:
        """The area and the segmentation of each object that has a pixel, by its `mask_id`."""
        if self._masks == "none" or not (mask := found.mask(0)):
            return {}
        ids = found.mask_ids.tolist()
        if not as_rle:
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


def _with_ids(image: Written, ids: Iterator[int]) -> bytes:
    """An image's annotations, one on each line, with their ids and the image's."""
    rests = image.attachment.split(_START)[1:]
    start = b'{"id":%%d,"image_id":%d,%%b' % image.number
    return b"\n".join([start % (id_, rest) for rest, id_ in zip(rests, ids, strict=False)])


def _member(name: str, items: Iterable[bytes]) -> Iterator[bytes]:
    """A further member of a JSON object: a list with one item on each line."""
    yield f',\n"{name}":['.encode()
    yield from ((b",\n" if place else b"\n") + item for place, item in enumerate(items))
    yield b"]"


def _finite(value: Any) -> Any:
    """The value with null for each number that JSON cannot hold."""
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
