"""`--to voc`: Pascal VOC's boxes and masks."""

import io
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from gtpipe.perception.exporters.common.base import Captured, File, TrainerFormat, stem_lists
from gtpipe.perception.exporters.common.detections import Detection, Detections, Found, fraction
from gtpipe.perception.exporters.common.exporter import Export
from gtpipe.perception.exporters.common.frame import Frame
from gtpipe.perception.labels.id_maps import relabelled
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array

_VOID = 255
_NOT_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")
# VOC's colours deal an index's bits out to red, green and blue, from the top bit down.
_PALETTE = bytes(
    sum((index >> (3 * bit + channel) & 1) << (7 - bit) for bit in range(3))
    for index in range(256)
    for channel in range(3)
)
# The shares at which VOC's guidelines call an object truncated or occluded.
_TRUNCATED, _OCCLUDED = 0.85, 0.95


class Voc(TrainerFormat, name="voc"):
    takes = "pick", "jpeg"

    def prepare(self, export: Export) -> None:
        self.choose_image()
        self._things = Detections(self.columns, 1, (kinds.SEMANTIC, kinds.KEYPOINTS), with_masks=True, background=True)
        self._occlusion = self.columns.use_all(self.columns.beside_image(kinds.OCCLUSION))
        self.facts["classes"] = self._things.classes.to_json()

    def write(self, frame: Frame) -> Any:
        name = self.add_image(frame, f"JPEGImages/{frame.stem}")
        frame.losses["Pictures that are PNG, though some VOC readers look for .jpg (--jpeg)"] += name.endswith(".png")
        found, occlusion = self._things.of(frame), frame.by_id(self._occlusion)
        things = found.things
        frame.instance_ids = [thing.instance_id for thing in things]
        is_segmented = self._add_masks(frame, found)
        assert frame.size
        size = {"width": frame.size[1], "height": frame.size[0], "depth": 3}
        root = _element(
            "annotation", {"folder": "JPEGImages", "filename": name, "size": size, "segmented": int(is_segmented)}
        )
        root.extend(
            _element("object", self._object(each, occlusion.get(each.instance_id), frame.size)) for each in things
        )
        ElementTree.indent(root)
        # As character references, which every reader takes whatever encoding it opens the file in.
        frame.files[f"Annotations/{frame.stem}.xml"] = ElementTree.tostring(root) + b"\n"
        return frame.stem, is_segmented

    def _object(self, thing: Detection, seen: Mapping[str, Any] | None, size: tuple[int, int]) -> dict[str, Any]:
        x, y, width, height = thing.box
        left, top = math.floor(x + 1e-6) + 1, math.floor(y + 1e-6) + 1
        right, bottom = max(math.ceil(x + width - 1e-6), left), max(math.ceil(y + height - 1e-6), top)
        inside, clear = fraction(seen, "percent_in_frame"), fraction(seen, "visibility_in_frame")
        is_at_edge = 1 in (left, top) or right == size[1] or bottom == size[0]
        return {
            "name": thing.label,
            "pose": "Unspecified",
            "truncated": int(is_at_edge if inside is None else inside < _TRUNCATED),
            **({} if clear is None else {"occluded": int(clear < _OCCLUDED)}),
            "difficult": 0,
            "bndbox": {"xmin": left, "ymin": top, "xmax": right, "ymax": bottom},
        }

    def _add_masks(self, frame: Frame, found: Found) -> bool:
        if not found.pixels:
            return False
        # The pixels of an object that the mask does not paint would be background.
        if found.lack_a_mask(found.regions()):
            frame.losses["Captures with no segmentation, since one of their objects has a box but no mask"] += 1
            return False
        ids = found.pixels.ids
        tables = {
            "Object": {thing.mask_id: place for place, thing in enumerate(found.things, 1)},
            "Class": {thing.mask_id: thing.number for thing in found.things},
        }
        for folder, table in tables.items():
            fitting = {id_: index for id_, index in table.items() if index < _VOID and id_ > 0}
            fate = f"Objects that are void in Segmentation{folder}, which holds indices up to {_VOID - 1}"
            frame.losses[fate] += len(table) - len(fitting)
            frame.files[f"Segmentation{folder}/{frame.stem}.png"] = _indexed(relabelled(ids, fitting, _VOID, np.uint8))
        return True

    def conclude(self, captured: Captured) -> Iterable[File]:
        yield from stem_lists("ImageSets/Main", self.counts, lambda: ((e.split, e.details[0]) for e in captured()))
        if self._things.has_masks:
            yield from stem_lists(
                "ImageSets/Segmentation",
                self.counts,
                lambda: ((e.split, e.details[0]) for e in captured() if e.details[1]),
            )


def _element(tag: str, content: Any) -> ElementTree.Element:
    element = ElementTree.Element(tag)
    if isinstance(content, dict):
        element.extend(_element(*child) for child in content.items())
    else:
        element.text = _NOT_XML.sub("\ufffd", str(content))
    return element


def _indexed(indices: Array) -> bytes:
    image, content = Image.fromarray(indices), io.BytesIO()
    image.putpalette(_PALETTE)
    image.save(content, "PNG", compress_level=2)
    return content.getvalue()
