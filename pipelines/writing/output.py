"""The destination of a write, and the format that it gets."""

import warnings
from collections.abc import Iterable

from gtpipe._arguments import coerce
from gtpipe.errors import ArgumentError, GtpipeWarning, suggest
from gtpipe.perception.exporters.common.export_sink import ExportSink
from gtpipe.perception.exporters.common.exporter import Export, Exporter, ExportOptions, PerSplit
from gtpipe.perception.exporters.registry import FORMATS, exporter_named
from gtpipe.perception.io.locations import as_location, lies_within, storage_at
from gtpipe.perception.model.location import Location
from gtpipe.perception.model.schema import Schema
from gtpipe.perception.store import Layout, StoreWriter, names
from gtpipe.perception.store.contents import replaceable_files
from gtpipe.perception.store.manifest import Manifest, newest_manifest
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
        self._appends: bool = coerce("append", options.append, bool)
        if self._appends:
            _check_may_append(options, self.format)
        self.base: Manifest | None = None
        """The dataset that is added to, if any. Known after `check_free`."""
        self.default_split = self._exporter_class.default_split if self._exporter_class else None
        """The shares for a source that has no splits, if the format needs some."""
        self.is_2d = bool(self._exporter_class and self._exporter_class.is_2d)

    @property
    def is_packed(self) -> bool:
        """Whether the result is a dataset in the packed layout."""
        return self.format == ARROW and (self.base.layout if self.base else self.layout) is Layout.PACKED

    def check_free(self, sources: Iterable[Location]) -> None:
        """Raise unless the destination may be written. This is worth knowing before a source is scanned."""
        for source in sources:
            if lies_within(source, self.path):
                raise ArgumentError(f"{self.path} holds the source, {source}. Write to another folder.")
        present = replaceable_files(self.path, self._overwrite or self._appends)
        if self._appends and present:
            self.base = newest_manifest(storage_at(self.path))
            if self.base is None and names.EXPORT_LIST in present:
                raise ArgumentError(f"{self.path} holds an export, and `append=True` adds only to a dataset.")
            if self.base and self.layout not in (Layout.PACKED, self.base.layout):
                raise ArgumentError(f"{self.path} has the layout {self.base.layout.value}. Leave out `layout=`.")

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
                raise ArgumentError(f"`{option}=` means nothing to `to={self.format!r}`. It is for: {takers}.")
        if self._exporter_class and self.layout is not Layout.PACKED:
            # No error, since programs for 0.1.0 may give one layout to every format.
            message = f"`layout=` means nothing to `to={self.format!r}`, and is ignored. It is for: {ARROW}."
            warnings.warn(message, GtpipeWarning, stacklevel=2)


def _check_may_append(options: ConvertOptions, format: str) -> None:
    if format != ARROW:
        raise ArgumentError(f"`append=True` adds only to a dataset. Add to one, and export that with `to={format!r}`.")
    for option in "overwrite", "resplit":
        if getattr(options, option):
            raise ArgumentError(
                f"`append=True` keeps what is stored, so it cannot go with `{option}=True`. Choose one."
            )
