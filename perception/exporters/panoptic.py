"""`--to coco-panoptic`: a PNG of segments for each capture, and COCO's JSON about them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gtpipe.perception.codecs.colors import spare_colors
from gtpipe.perception.codecs.encoders import encode_png
from gtpipe.perception.exporters.coco import CocoFormat, compact
from gtpipe.perception.exporters.common.exporter import Export, Unusable
from gtpipe.perception.exporters.common.trainer_format import Frame
from gtpipe.perception.labels.boxes import UNCLASSED
from gtpipe.perception.labels.classes import own_classes
from gtpipe.perception.labels.column_choice import RunLabelers
from gtpipe.perception.labels.id_maps import regions, relabelled
from gtpipe.perception.labels.masks import BlankMasks, InstanceMaskColumns, class_map
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.kinds import IGNORED
from gtpipe.perception.model.schema import Column

Layer = tuple[Array, dict[int, dict[str, Any]]]
"""A map of segment ids, and each segment's entry."""


class Panoptic(CocoFormat):
    """Things are the instance mask's objects. Stuff is each semantic class that does not have a thing's name."""

    prefix = "panoptic"

    def prepare(self, export: Export) -> None:
        super().prepare(export)
        chooser = self.chooser
        self._masks = InstanceMaskColumns(chooser, (), are_written=True)
        lists = self._masks.labelling(chooser)
        self._lists, self._semantic = RunLabelers(chooser, [lists]), chooser.use_all(chooser.together(kinds.SEMANTIC))
        if not (lists or self._semantic):
            raise chooser.lack("an instance mask and its list of objects, or a semantic mask")
        self._classes = RunLabelers(chooser, [lists, self._semantic]).classes(1, *self._semantic, background=True)
        self._things, self._blank_masks = own_classes(*lists), BlankMasks(chooser)
        self.categories = [
            {"id": id_, "name": name, "supercategory": name, "isthing": int(name in self._things), "color": color[:3]}
            for (name, id_), color in zip(self._classes.numbers.items(), spare_colors(()), strict=False)
        ]
        self.facts["classes"] = self._classes.to_json()

    def write(self, frame: Frame) -> Any:
        image, run = self.image(frame), frame.key["run"]
        # As colours, these are easy to tell apart.
        segment_ids = (int.from_bytes(color[:3], "little") for color in spare_colors(()))
        lists = self._lists.of(run) if self._masks.of_run(run) else ()
        layers = [self._objects(frame, lists, segment_ids)] if lists else []
        has_stuff = not own_classes(*self._semantic) <= self._things
        semantic = [mask for mask in self._semantic if frame.has(mask.name)]
        if semantic and (has_stuff or not lists):
            layers.append(self._stuff(frame, semantic, segment_ids, with_crowds=not lists))
        if not layers:
            raise Unusable("it has no mask")
        (front, front_entries), (back, back_entries) = layers[0], layers[-1]
        segments, entries = np.where(front > 0, front, back), front_entries | back_entries
        counts, boxes = regions(segments).of(np.array(list(entries), np.int64))
        info = [
            {"id": segment, **entry, "area": area, "bbox": box}
            for (segment, entry), area, box in zip(entries.items(), counts.tolist(), boxes.tolist(), strict=True)
            if area
        ]
        frame.instance_ids = [each["instance_id"] for each in info if "instance_id" in each]
        colors = segments.astype("<u4").view(np.uint8).reshape(*segments.shape, 4)[..., :3]
        frame.files[f"annotations/{self.prefix}_{frame.split}/{frame.stem}.png"] = encode_png(colors)
        frame.attachment = compact({"image_id": 0, "file_name": f"{frame.stem}.png", "segments_info": info}).encode()
        return image

    def _objects(self, frame: Frame, lists: Sequence[Column], segment_ids: Iterator[int]) -> Layer:
        for column in (*lists, *self._masks.of_run(frame.key["run"])):
            frame.require(column.name)
        table, entries = {}, {}
        for instance_id, label in frame.labels(lists).items():
            if label is None or (number := self._classes.numbers.get(label)) is None:
                frame.losses[UNCLASSED] += 1
            elif instance_id > 0:
                table[instance_id] = segment = next(segment_ids)
                entries[segment] = {"category_id": number, "instance_id": instance_id, "iscrowd": 0}
        mask = self._masks.of(frame.records, frame, 0)
        assert mask
        return relabelled(frame.checked(self._blank_masks, mask.ids, lists), table, 0), entries

    def _stuff(self, frame: Frame, masks: Sequence[Column], segment_ids: Iterator[int], with_crowds: bool) -> Layer:
        """A segment for each class of stuff. In a merged run without an instance mask, classes of things are crowds."""
        segments = {name: next(segment_ids) for name in self._classes.names if with_crowds or name not in self._things}
        entries = {
            segment: {"category_id": self._classes.numbers[name], "iscrowd": int(name in self._things)}
            for name, segment in segments.items()
        }
        ids = frame.checked(self._blank_masks, class_map(frame, 0, masks, segments, IGNORED), masks)
        return np.maximum(ids, 0), entries
