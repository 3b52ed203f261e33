"""`--to voc`: Pascal VOC's boxes and masks."""

import io
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from gtpipe.perception.exporters.common.exporter import Export, File
from gtpipe.perception.exporters.common.trainer_format import Captured, Frame, TrainerFormat, lack_a_mask
from gtpipe.perception.labels.boxes import Detection, Detections
from gtpipe.perception.labels.detections import Detector
from gtpipe.perception.labels.id_maps import relabelled
from gtpipe.perception.model import kinds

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


class Voc(TrainerFormat):
    """An XML file of boxes for each capture, and class and object masks where every object has one."""

    is_2d = True

    def prepare(self, export: Export) -> None:
        self.choose_image()
        self._detector = Detector(self.chooser, 1, (kinds.SEMANTIC, kinds.KEYPOINTS), with_masks=True, background=True)
        self._occlusion = self.chooser.use_all(self.chooser.beside_image(kinds.OCCLUSION))
        self._attributes = self.chooser.use_all(self.chooser.beside_image(kinds.ATTRIBUTES))
        self.facts["classes"] = self._detector.classes.to_json()

    def write(self, frame: Frame) -> Any:
        name = self.add_image(frame, f"JPEGImages/{frame.stem}")
        frame.losses["Images that are PNG, though some VOC readers look for .jpg (`jpeg=True`)"] += name.endswith(
            ".png"
        )
        found, visibility = frame.detections(self._detector), frame.visibility(self._occlusion)
        frame.instance_ids = [each.instance_id for each in found]
        is_segmented = self._add_masks(frame, found)
        size = {"width": frame.size[1], "height": frame.size[0], "depth": 3}
        header = {"folder": "JPEGImages", "filename": name, "size": size, "segmented": int(is_segmented)}
        root = _element("annotation", header)
        stated = {each["instance_id"]: each for column in self._attributes for each in frame[column] or ()}
        for each in found:
            fields = self._object(each, visibility.get(each.instance_id, {}), frame.size)
            root.append(_element("object", fields | _attributes(stated.get(each.instance_id, {}))))
        ElementTree.indent(root)
        # As character references, which every reader takes whatever encoding it opens the file in.
        frame.files[f"Annotations/{frame.stem}.xml"] = ElementTree.tostring(root) + b"\n"
        return is_segmented

    def _object(self, detection: Detection, shares: Mapping[str, Any], size: tuple[int, int]) -> dict[str, Any]:
        x, y, width, height = detection.box
        left, top = math.floor(x + 1e-6) + 1, math.floor(y + 1e-6) + 1
        right, bottom = max(math.ceil(x + width - 1e-6), left), max(math.ceil(y + height - 1e-6), top)
        inside, clear = shares.get("percent_in_frame"), shares.get("visibility_in_frame")
        is_at_edge = 1 in (left, top) or right == size[1] or bottom == size[0]
        return {
            "name": detection.label,
            "pose": "Unspecified",
            "truncated": int(is_at_edge if inside is None else inside < _TRUNCATED),
            **({} if clear is None else {"occluded": int(clear < _OCCLUDED)}),
            "difficult": 0,
            "bndbox": {"xmin": left, "ymin": top, "xmax": right, "ymax": bottom},
        }

    def _add_masks(self, frame: Frame, found: Detections) -> bool:
        """Add the capture's two masks, if it can have them."""
        if not (mask := found.mask(0)):
            return False
        # The pixels of an object that the mask does not paint would be background.
        if lack_a_mask(found, set(found.mask_ids[mask.measure(found.mask_ids)[0] > 0].tolist())):
            frame.losses["Captures with no segmentation, since one of their objects has a box but no mask"] += 1
            return False
        tables = {
            "Object": {detection.mask_id: place for place, detection in enumerate(found, 1)},
            "Class": {detection.mask_id: detection.number for detection in found},
        }
        for folder, table in tables.items():
            fitting = {id_: index for id_, index in table.items() if index < _VOID and id_ > 0}
            fate = f"Objects that are void in Segmentation{folder}, which holds indices up to {_VOID - 1}"
            frame.losses[fate] += len(table) - len(fitting)
            image, content = Image.fromarray(relabelled(mask.ids, fitting, _VOID, np.uint8)), io.BytesIO()
            image.putpalette(_PALETTE)
            image.save(content, "PNG", compress_level=2)
            frame.files[f"Segmentation{folder}/{frame.stem}.png"] = content.getvalue()
        return True

    def conclude(self, captured: Captured) -> Iterable[File]:
        yield from self.stem_lists("ImageSets/Main", captured)
        if self._detector.has_masks:
            yield from self.stem_lists("ImageSets/Segmentation", lambda: (each for each in captured() if each.details))


def _attributes(record: Mapping[str, Any]) -> dict[str, Any]:
    """What the source states of an object, as VOC writes it."""
    flags = {name: int(record[name]) for name in ("truncated", "occluded", "difficult") if record.get(name) is not None}
    return flags | ({"pose": record["pose"]} if record.get("pose") else {})


def _element(tag: str, content: Any) -> ElementTree.Element:
    """An element with a child for each item of a dict, or else with text."""
    element = ElementTree.Element(tag)
    if isinstance(content, dict):
        element.extend(_element(*child) for child in content.items())
    else:
        element.text = _NOT_XML.sub("\ufffd", str(content))
    return element
