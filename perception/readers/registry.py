"""The formats that gtpipe reads. To add one, write a `base.Reader` and give it a line here."""

import functools
import os
import pkgutil
from collections.abc import Iterator, Sequence
from typing import Any

from gtpipe._enums import NamedEnum
from gtpipe.perception.model.captures import Source
from gtpipe.perception.readers.base import Reader

READERS = {
    "dataset": "stored:DatasetReader",
    "solo": "solo.reader:SoloReader",
    "legacy": "legacy.run:LegacyReader",
    "npz": "tensors.files:NpzExportReader",
    "tensors": "tensors.files:TensorFilesReader",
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


# OLD from here
PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]


class OnError(NamedEnum):
    STOP = "stop"
    SKIP = "skip"


class Found:
    def __init__(self, sources: Any) -> None:
        self.sources, self.path, self.root = sources, sources.paths[0], sources.roots[0]


def find_sources(src: Any) -> list[Found]:
    from gtpipe.perception.readers.common.sources import Sources

    return list(map(Found, Sources.find(src if isinstance(src, list | tuple) else [src])))


def open_found(found: Sequence[Found], assign_splits: bool = False, **options: Any) -> Source:
    from gtpipe.perception.readers.common.sources import Sources

    return Sources([each.sources._parts[0] for each in found]).open(assign_splits=assign_splits, **options).whole


def open_source(src: Any, **options: Any) -> Source:
    return open_found(find_sources(src), True, **options)
