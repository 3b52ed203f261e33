"""The export formats by name."""

import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gtpipe.perception.exporters.common.exporter import Exporter

FORMATS = {
    "bop": "bop:Bop",
    "coco": "coco:Coco",
    "coco-panoptic": "panoptic:Panoptic",
    "images": "image_files:ImageFiles",
    "kitti": "kitti:Kitti",
    "mot": "mot:Mot",
    "nerfstudio": "nerfstudio:Nerfstudio",
    "npz": "npz:Npz",
    "ply": "ply:Ply",
    "solo": "solo.exporter:Solo",
    "voc": "voc:Voc",
    "yolo": "yolo:Yolo",
    "yolo-obb": "yolo:OrientedBoxes",
    "yolo-pose": "yolo:Keypoints",
    "yolo-seg": "yolo:Segments",
}
"""Each format's module in this package, and its class."""


def exporter_named(name: str) -> type["Exporter"]:
    """The exporter of a format. Its module is imported on first use, so that a format costs nothing until then."""
    exporter: type[Exporter] = pkgutil.resolve_name(f"{__package__}.{FORMATS[name]}")
    return exporter
