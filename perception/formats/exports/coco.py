"""`--to coco` and `--to coco-panoptic`."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gtpipe._version import __version__
from gtpipe.perception import kinds
from gtpipe.perception.classes import Classes
from gtpipe.perception.element_type import Array
from gtpipe.perception.formats.colors import spare_colors
from gtpipe.perception.formats.encoders import encode_png
from gtpipe.perception.formats.exporter import Export, Unusable
from gtpipe.perception.formats.exporting.base import Captured, File, TrainerFormat, Written
from gtpipe.perception.formats.exporting.class_masks import relabelled
from gtpipe.perception.formats.exporting.frame import Frame
from gtpipe.perception.formats.exporting.joints import Joints
from gtpipe.perception.formats.exporting.options import Masks
from gtpipe.perception.formats.exporting.outlines import Ring, joined, trace
from gtpipe.perception.formats.exporting.run_lengths import measure
from gtpipe.perception.formats.exporting.things import UNCLASSED, Thing, Things, by_id, fraction

_compact = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode
_START = '{"image_id":0,'
_VISIBILITY = "percent_visible", "percent_in_frame", "visibility_in_frame"
_MASKLESS = "Objects with a box but no segmentation, since no mask shows them (--masks none writes boxes alone)"


class _CocoFormat(TrainerFormat):
    """A capture's details are its image's entry, and its annotations as JSON text, each beginning with _START."""

    takes: Sequence[str] = "pick", "jpeg"
    prefix: str
    categories: Sequence[Mapping[str, Any]]

    def prepare(self, export: Export) -> None:
        self.choose_picture()
        self.camera = self.columns.one(kinds.CAMERA)

    def image(self, frame: Frame) -> dict[str, Any]:
        name = self.add_picture(frame, f"images/{frame.split}/{frame.stem}")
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
        yield _compact({"info": info, "licenses": [], "categories": self.categories})[:-1]
        yield ',\n"images":['
        yield from _listed(
            _compact({"id": each.number, **each.details[0]}) for each in captured() if each.split == split
        )
        yield '],\n"annotations":['
        yield from _listed(self._annotations(each) for each in captured() if each.split == split and each.details[1])
        yield "]}\n"

    def _annotations(self, image: Written) -> str:
        ids = self._annotation_ids
        rests = image.details[1].split(_START)[1:]
        return "\n".join(f'{{"id":{next(ids)},"image_id":{image.number},{rest}' for rest in rests)


class Coco(_CocoFormat, name="coco"):
    takes = "pick", "jpeg", "masks"
    prefix = "instances"

    def prepare(self, export: Export) -> None:
        super().prepare(export)
        self._things = Things(self.columns, 1, with_masks=self.options.masks is not Masks.NONE)
        if self.options.masks in (Masks.RLE, Masks.POLYGONS) and not self._things.mask:
            raise self.columns.lack("an instance mask for --masks")
        self._masks = (self.options.masks or Masks.RLE) if self._things.mask else Masks.NONE
        self._occlusion = self.columns.one(kinds.OCCLUSION)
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
        image, things = self.image(frame), self._things.of(frame)
        frame.instance_ids = [thing.instance_id for thing in things]
        rings: Mapping[int, list[Ring]] = {}
        if self._masks is Masks.POLYGONS and self._things.mask and frame.has(self._things.mask):
            rings = trace(frame.ids(self._things.mask), frame.instance_ids, through_pixels=False)
        occlusion, people = by_id(frame, self._occlusion), by_id(frame, self._joints.column if self._joints else None)
        annotations = []
        for thing in things:
            entry = self._annotation(frame, thing, rings)
            if self._joints and frame.size:
                points = self._joints.of(people.get(thing.instance_id), frame.size)
                entry["keypoints"] = list(itertools.chain.from_iterable(points))
                entry["num_keypoints"] = sum(state > 0 for _, _, state in points)
            if seen := occlusion.get(thing.instance_id):
                entry |= {name: fraction(seen, name) for name in _VISIBILITY}
            annotations.append(entry)
        return image, _compact(annotations)[1:-1]

    def _annotation(self, frame: Frame, thing: Thing, rings: Mapping[int, list[Ring]]) -> dict[str, Any]:
        area = thing.region.area if thing.region else thing.box[2] * thing.box[3]
        found: dict[str, Any] = {
            "image_id": 0,
            "category_id": thing.number,
            "bbox": thing.box,
            "area": area,
            "iscrowd": 0,
            "instance_id": thing.instance_id,
        }
        if self._masks is Masks.NONE:
            return found
        if thing.region is None:
            frame.losses[_MASKLESS] += 1
        elif self._masks is Masks.RLE:
            found["segmentation"] = {"size": frame.size, "counts": thing.region.counts}
        else:
            found["segmentation"] = [points.ravel().tolist() for points in _polygons(rings[thing.instance_id])]
        return found


class Panoptic(_CocoFormat, name="coco-panoptic"):
    """Things are the instance mask's objects. Stuff is each semantic class that does not have a thing's name."""

    prefix = "panoptic"

    def prepare(self, export: Export) -> None:
        super().prepare(export)
        self._mask, self._semantic = self.columns.one(kinds.INSTANCE), self.columns.one(kinds.SEMANTIC)
        self._listing = self._mask and (self.columns.objects_of(self._mask) or self.columns.one(kinds.BOXES2D))
        if not (self._listing or self._semantic):
            raise self.columns.lack("an instance mask and its list of objects, or a semantic mask")
        self._things = Classes(self._listing, 1) if self._listing else None
        things = self._things.numbers if self._things else {}
        classes = dict(sorted(self._semantic.labels.items())) if self._semantic else {}
        names = dict.fromkeys(name for name in classes.values() if name not in things)
        stuff = {name: number for number, name in enumerate(names, len(things) + 1)}
        self._stuff = {id_: stuff[name] for id_, name in classes.items() if name in stuff}
        self.categories = [
            {"id": id_, "name": name, "supercategory": name, "isthing": int(name in things), "color": color[:3]}
            for (name, id_), color in zip((things | stuff).items(), spare_colors(()), strict=False)
        ]
        self.facts["classes"] = (self._things.to_json() if self._things else []) + [
            {"id": number, "name": classes[id_], "column": self._semantic and self._semantic.name, "label_id": id_}
            for id_, number in self._stuff.items()
        ]

    def write(self, frame: Frame) -> Any:
        image = self.image(frame)
        # As colours, these are easy to tell apart.
        segment_ids = (int.from_bytes(color[:3], "little") for color in spare_colors(()))
        entries: dict[int, dict[str, Any]] = {}
        layers = []
        if self._mask and self._listing and self._things:
            if not frame.has(self._listing):
                raise Unusable(f"it has no '{self._listing.name}'")
            table = {}
            for instance_id, record in by_id(frame, self._listing).items():
                if (number := self._things.number_of(record, self._listing)) is None:
                    frame.losses[UNCLASSED] += 1
                elif instance_id > 0:
                    table[instance_id] = segment = next(segment_ids)
                    entries[segment] = {"category_id": number, "instance_id": instance_id}
            layers.append(relabelled(frame.ids(self._mask), table, 0))
        if self._semantic and (not layers or (self._stuff and frame.has(self._semantic))):
            of_class = {number: next(segment_ids) for number in dict.fromkeys(self._stuff.values())}
            entries |= {segment: {"category_id": number} for number, segment in of_class.items()}
            table = {id_: of_class[number] for id_, number in self._stuff.items()}
            layers.append(relabelled(frame.ids(self._semantic), table, 0))
        segments = np.where(layers[0] > 0, layers[0], layers[-1])
        regions = measure(segments, entries)
        info = [
            {"id": segment, **entry, "area": region.area, "bbox": region.box, "iscrowd": 0}
            for segment, entry in entries.items()
            if (region := regions[segment]).area
        ]
        frame.instance_ids = [each["instance_id"] for each in info if "instance_id" in each]
        colors = segments.astype("<u4").view(np.uint8).reshape(*segments.shape, 4)[..., :3]
        frame.files[f"annotations/{self.prefix}_{frame.split}/{frame.stem}.png"] = encode_png(colors)
        return image, _compact({"image_id": 0, "file_name": f"{frame.stem}.png", "segments_info": info})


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
