"""Checking a source's files, and its labels against each other and against its images.

`rows` reads each capture as a `frame`, and runs the functions that `checks` lists. `runs`, `neighbours` and
`duplicates` look across captures, and `validator` sums up.
"""

from gtpipe.pipelines.inspect.validation.findings import Coverage, Finding, Validation
from gtpipe.pipelines.inspect.validation.validator import validate

__all__ = ["Coverage", "Finding", "Validation", "validate"]
