"""What a run writes, where, and how: the options that `convert`, `process` and `write` share."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from gtpipe._arguments import coerce
from gtpipe.errors import ArgumentError, suggest
from gtpipe.perception.formats.export_sink import ExportSink
from gtpipe.perception.formats.exporter import Export
from gtpipe.perception.sink import Sink
from gtpipe.perception.sources import PathLike, as_path
from gtpipe.perception.store import Layout, StoreWriter
from gtpipe.perception.store.destination import replaceable_files

ARROW = "arrow"


@dataclass(frozen=True)
class Output:
    path: Path
    format: str
    layout: Layout
    overwrite: bool

    @classmethod
    def checked(cls, dst: PathLike, to: str, layout: str, overwrite: bool) -> Self:
        return cls(as_path(dst, "dst"), _format_name(to), coerce("layout", layout, Layout), overwrite)

    def check_free(self, sources: Iterable[Path] = ()) -> None:
        """Raise unless the destination may be written. Worth knowing before a source is scanned."""
        own = Path(os.path.realpath(self.path))
        for source in sources:
            if Path(os.path.realpath(source)).is_relative_to(own):
                raise ArgumentError(f"{self.path} holds the source, {source}. Write to another folder.")
        replaceable_files(self.path, self.overwrite)

    def sink(self, export: Export, job: str | None) -> Sink:
        """Raises if the format cannot hold these columns. Writes nothing before it is entered."""
        if self.format == ARROW:
            return StoreWriter(
                self.path,
                export.schema,
                layout=self.layout,
                overwrite=self.overwrite,
                unconfirmed=export.unconfirmed,
                job=job,
            )
        from gtpipe.perception.formats.exports import EXPORTERS

        exporter = EXPORTERS[self.format](export)
        return ExportSink(self.path, export.schema, exporter, overwrite=self.overwrite, job=job)


def _format_name(typed: str) -> str:
    name: str = coerce("to", typed, str).strip().casefold().replace("_", "-")
    if name != ARROW:
        from gtpipe.perception.formats.exports import EXPORTERS

        if name not in EXPORTERS:
            raise ArgumentError(f"'to': there is no format {typed!r}. {suggest(name, [ARROW, *EXPORTERS])}")
    return name
