"""The destination of a write, and the format that it gets."""

from collections.abc import Iterable

from gtpipe._arguments import coerce
from gtpipe.errors import ArgumentError, suggest
from gtpipe.perception.exporters.common.export_sink import ExportSink
from gtpipe.perception.exporters.common.exporter import Export, Exporter, ExportOptions, PerSplit
from gtpipe.perception.exporters.registry import FORMATS, exporter_named
from gtpipe.perception.io.locations import as_location, lies_within
from gtpipe.perception.model.location import Location
from gtpipe.perception.model.schema import Schema
from gtpipe.perception.store import Layout, StoreWriter
from gtpipe.perception.store.contents import replaceable_files
from gtpipe.perception.store.sink import Sink
from gtpipe.perception.views.splits import has_splits
from gtpipe.pipelines.writing.options import ARROW, ConvertOptions


class Output:
    """Where a result goes and in which format. Creating one checks those options."""

    def __init__(self, options: ConvertOptions) -> None:
        self.path = as_location(options.dst, "dst")
        self.layout: Layout = coerce("layout", options.layout, Layout)
        self.export_options = ExportOptions.checked(
            options.pick, options.masks, options.jpeg, options.depth_scale, options.lidar, options.upright
        )
        self.format: str = coerce("to", options.to, str).strip().casefold().replace("_", "-")
        if self.format != ARROW and self.format not in FORMATS:
            raise ArgumentError(f"'to': there is no format {options.to!r}. {suggest(self.format, [ARROW, *FORMATS])}")
        self._overwrite = options.overwrite
        self._exporter_class = None if self.format == ARROW else exporter_named(self.format)
        self._check_export_options()
        self.is_packed = self.format == ARROW and self.layout is Layout.PACKED
        self.default_split = self._exporter_class.default_split if self._exporter_class else None
        """The shares for a source that has no splits, if the format needs some."""

    def check_free(self, sources: Iterable[Location]) -> None:
        """Raise unless the destination may be written. This is worth knowing before a source is scanned."""
        for source in sources:
            if lies_within(source, self.path):
                raise ArgumentError(f"{self.path} holds the source, {source}. Write to another folder.")
        replaceable_files(self.path, self._overwrite)

    def exporter(self, export: Export) -> Exporter | None:
        """Create the format's exporter, or None for a dataset. Raises if the format cannot hold these columns."""
        if self._exporter_class is None:
            return None
        if has_splits(export.schema) and not self._exporter_class.lays_out_splits:
            return PerSplit(export, self._exporter_class)
        return self._exporter_class(export)

    def sink(self, schema: Schema, exporter: Exporter | None, job: str | None) -> Sink:
        """Create the sink, which writes nothing before it is entered."""
        if exporter:
            return ExportSink(self.path, schema, exporter, overwrite=self._overwrite, job=job)
        return StoreWriter(self.path, schema, layout=self.layout, overwrite=self._overwrite, job=job)

    def _check_export_options(self) -> None:
        for option in self.export_options.given():
            if self._exporter_class is None or option not in self._exporter_class.takes:
                takers = ", ".join(name for name in FORMATS if option in exporter_named(name).takes)
                flag = option.replace("_", "-")
                raise ArgumentError(f"--{flag} means nothing to --to {self.format}. It is for: {takers}.")
