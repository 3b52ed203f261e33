"""One HTML file that shows what a source holds, and what a pipeline makes of it."""

from gtpipe.pipelines.inspect.report.page import report

__all__ = ["report"]
