"""Checking a source's files, and its labels against its pixels."""

from gtpipe.pipelines.validation.audit import validate
from gtpipe.pipelines.validation.findings import Finding, Validation

__all__ = ["Finding", "Validation", "validate"]
