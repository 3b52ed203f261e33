"""What a run writes, where, and how: the options that `convert`, `process` and `write` share."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from gtpipe._arguments import coerce
from gtpipe.errors import ArgumentError, suggest
from gtpipe.perception.exporters.common.bucket_export import BucketExport
from gtpipe.perception.exporters.common.exporter import Export, Exporter
from gtpipe.perception.exporters.common.folder_export import FolderExport
from gtpipe.perception.exporters.common.options import ExportOptions
from gtpipe.perception.exporters.common.per_split import PerSplit
from gtpipe.perception.io.locations import Location, as_location, lies_within
from gtpipe.perception.model.schema import Schema
from gtpipe.perception.readers.registry import PathLike
from gtpipe.perception.store import Layout, StoreWriter
from gtpipe.perception.store.contents import replaceable_files
from gtpipe.perception.store.sink import Sink
from gtpipe.perception.views.splits import has_splits

ARROW = "arrow"


@dataclass(frozen=True)
class Output:
    path: Location
    format: str
    layout: Layout
    overwrite: bool
    options: ExportOptions

    @classmethod
    def checked(cls, dst: PathLike, to: str, layout: str, overwrite: bool, options: ExportOptions) -> Self:
        return cls(
            as_location(dst, "dst"), _format_name(to, options), coerce("layout", layout, Layout), overwrite, options
        )

    @property
    def is_packed(self) -> bool:
        return (self.format, self.layout) == (ARROW, Layout.PACKED)

    @property
    def default_split(self) -> str | None:
        """The shares for a source that has no split, if the format needs some."""
        format = _exporters(self.format).get(self.format)
        return format.default_split if format else None

    def check_free(self, sources: Iterable[Location] = ()) -> None:
        """Raise unless the destination may be written. Worth knowing before a source is scanned."""
        for source in sources:
            if lies_within(source, self.path):
                raise ArgumentError(f"{self.path} holds the source, {source}. Write to another folder.")
        replaceable_files(self.path, self.overwrite)

    def exporter(self, export: Export) -> Exporter | None:
        """None for a dataset. Raises if the format cannot hold these columns."""
        if (format := _exporters(self.format).get(self.format)) is None:
            return None
        return PerSplit(export, format) if has_splits(export.schema) and not format.lays_out_splits else format(export)

    def sink(self, schema: Schema, exporter: Exporter | None, job: str | None) -> Sink:
        """Writes nothing before it is entered."""
        if exporter and isinstance(self.path, Path):
            return FolderExport(self.path, schema, exporter, overwrite=self.overwrite, job=job)
        if exporter and not isinstance(self.path, Path):
            return BucketExport(self.path, schema, exporter, overwrite=self.overwrite, job=job)
        return StoreWriter(self.path, schema, layout=self.layout, overwrite=self.overwrite, job=job)


def _exporters(format: str | None = None) -> Mapping[str, type[Exporter]]:
    """Writing a dataset does not wait for them to load."""
    if format == ARROW:
        return {}
    from gtpipe.perception.exporters import EXPORTERS

    return EXPORTERS


def _format_name(typed: str, options: ExportOptions) -> str:
    name: str = coerce("to", typed, str).strip().casefold().replace("_", "-")
    known = _exporters(name)
    if name != ARROW and name not in known:
        raise ArgumentError(f"'to': there is no format {typed!r}. {suggest(name, [ARROW, *known])}")
    for option in options.given():
        if name == ARROW or option not in known[name].takes:
            takers = ", ".join(other for other, format in _exporters().items() if option in format.takes)
            raise ArgumentError(f"--{option.replace('_', '-')} means nothing to --to {name}. It is for: {takers}.")
    return name
