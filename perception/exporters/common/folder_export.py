"""TRANSITION."""

from gtpipe.perception.exporters.common.export_sink import ExportSink

FolderExport = ExportSink
