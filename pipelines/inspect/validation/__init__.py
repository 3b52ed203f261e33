"""Checking a source's files, and its labels against each other and against its images."""

from gtpipe.pipelines.inspect.validation.audit import validate
from gtpipe.pipelines.inspect.validation.findings import Coverage, Finding, Validation

__all__ = ["Coverage", "Finding", "Validation", "validate"]
