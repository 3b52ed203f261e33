"""The formats that gtpipe reads. To add one, write a `base.Reader` and give it a line here."""

import functools
import pkgutil
from collections.abc import Iterator

from gtpipe.perception.readers.base import Reader

READERS = {
    "dataset": "stored:DatasetReader",
    "solo": "solo.source:SoloReader",
    "legacy": "legacy.run:LegacyReader",
    "npz": "tensors.files:NpzExportReader",
    "bop": "renderers.bop:BopReader",
    "kubric": "renderers.kubric:KubricReader",
    "blenderproc": "renderers.blenderproc:BlenderProcReader",
    "replicator": "renderers.replicator:ReplicatorReader",
    "coco": "photos.coco:CocoReader",
    "yolo": "photos.yolo:YoloReader",
    "voc": "photos.voc:VocReader",
    "tensors": "tensors.files:TensorFilesReader",
    "photos": "photos.folder:PhotoFolderReader",
}
"""Each reader's module in this package, and its class. A path goes to the first reader that recognises it."""


@functools.cache
def reader_named(name: str) -> Reader:
    """Return a reader. Its module is imported on first use, so that a format costs nothing until then."""
    reader: Reader = pkgutil.resolve_name(f"{__package__}.{READERS[name]}")()
    return reader


def readers() -> Iterator[Reader]:
    """Return the readers, in the order in which they are asked."""
    return map(reader_named, READERS)
