"""`--to coco-panoptic`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gtpipe.perception.codecs.colors import spare_colors
from gtpipe.perception.codecs.encoders import encode_png
from gtpipe.perception.exporters.coco import CocoFormat, compact
from gtpipe.perception.exporters.common.class_masks import class_map
from gtpipe.perception.exporters.common.columns import classes_of
from gtpipe.perception.exporters.common.exporter import Export, Unusable
from gtpipe.perception.exporters.common.frame import UNCLASSED, Frame
from gtpipe.perception.exporters.common.instance_masks import InstanceMasks
from gtpipe.perception.exporters.common.labelers import JoinedClasses, Labelers
from gtpipe.perception.exporters.common.run_lengths import measure
from gtpipe.perception.exporters.common.sightings import label_of
from gtpipe.perception.labels.id_maps import relabelled
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column

Layer = tuple[Array, dict[int, dict[str, Any]]]
"""A map of segment ids, and each segment's entry."""


class Panoptic(CocoFormat, name="coco-panoptic"):
    """Things are the instance mask's objects. Stuff is each semantic class that does not have a thing's name."""

    prefix = "panoptic"

    def prepare(self, export: Export) -> None:
        super().prepare(export)
        columns = self.columns
        self._masks = InstanceMasks(columns, (), are_written=True)
        lists = self._masks.listings or (columns.together(kinds.BOXES2D) if self._masks.columns else [])
        self._lists, self._semantic = Labelers(columns, [lists]), columns.use_all(columns.together(kinds.SEMANTIC))
        if not (lists or self._semantic):
            raise columns.lack("an instance mask and its list of objects, or a semantic mask")
        self._classes, self._things = JoinedClasses([*lists, *self._semantic], 1, background=True), classes_of(*lists)
        self.categories = [
            {"id": id_, "name": name, "supercategory": name, "isthing": int(name in self._things), "color": color[:3]}
            for (name, id_), color in zip(self._classes.numbers.items(), spare_colors(()), strict=False)
        ]
        self.facts["classes"] = self._classes.to_json()

    def write(self, frame: Frame) -> Any:
        image = self.image(frame)
        # As colours, these are easy to tell apart.
        segment_ids = (int.from_bytes(color[:3], "little") for color in spare_colors(()))
        lists = self._lists.of(frame) if self._masks.of_run(frame) else ()
        layers = [self._objects(frame, lists, segment_ids)] if lists else []
        has_stuff = not classes_of(*self._semantic) <= self._things
        if (has_stuff or not lists) and (semantic := list(filter(frame.has, self._semantic))):
            layers.append(self._stuff(frame, semantic, segment_ids, with_crowds=not lists))
        if not layers:
            raise Unusable("it has no mask")
        segments = np.where(layers[0][0] > 0, layers[0][0], layers[-1][0])
        entries = layers[0][1] | layers[-1][1]
        regions = measure(segments, entries)
        info = [
            {"id": segment, **entry, "area": region.area, "bbox": region.box}
            for segment, entry in entries.items()
            if (region := regions[segment]).area
        ]
        frame.instance_ids = [each["instance_id"] for each in info if "instance_id" in each]
        colors = segments.astype("<u4").view(np.uint8).reshape(*segments.shape, 4)[..., :3]
        frame.files[f"annotations/{self.prefix}_{frame.split}/{frame.stem}.png"] = encode_png(colors)
        return image, compact({"image_id": 0, "file_name": f"{frame.stem}.png", "segments_info": info})

    def _objects(self, frame: Frame, lists: Sequence[Column], segment_ids: Iterator[int]) -> Layer:
        for column in (*lists, *self._masks.of_run(frame)):
            if not frame.has(column):
                raise Unusable(f"it has no '{column.name}'")
        table, entries = {}, {}
        labels = {each["instance_id"]: label_of(each, column) for column in lists for each in frame[column]}
        for instance_id, label in labels.items():
            if label is None or (number := self._classes.numbers.get(label)) is None:
                frame.losses[UNCLASSED] += 1
            elif instance_id > 0:
                table[instance_id] = segment = next(segment_ids)
                entries[segment] = {"category_id": number, "instance_id": instance_id, "iscrowd": 0}
        pixels = self._masks.of(frame)
        assert pixels
        return relabelled(pixels.ids, table, 0), entries

    def _stuff(self, frame: Frame, masks: Sequence[Column], segment_ids: Iterator[int], with_crowds: bool) -> Layer:
        """A run with no instance mask may be merged with one whose things it shows. Each such class is a crowd."""
        segments = {name: next(segment_ids) for name in self._classes.names if with_crowds or name not in self._things}
        entries = {
            segment: {"category_id": self._classes.numbers[name], "iscrowd": int(name in self._things)}
            for name, segment in segments.items()
        }
        return np.maximum(class_map(frame, masks, segments), 0), entries
