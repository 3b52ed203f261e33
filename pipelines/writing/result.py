"""What `convert` and `process` return."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gtpipe.perception.model.captures import Skipped
from gtpipe.perception.model.schema import Schema


@dataclass(frozen=True, kw_only=True)
class Result:
    """What a run read, wrote and skipped."""

    destination: Path | str
    """A Path, or the URL of a place in a bucket."""
    backend: str
    """"cpu" or "gpu"."""
    schema: Schema
    """The columns written."""
    read: int
    written: int
    """Captures. A dry run reads and writes none."""
    resumed: int
    """Of the captures written, those that an interrupted run had finished."""
    splits: Mapping[str, int]
    """The captures written to each split, if there are splits."""
    skipped: Sequence[Skipped]
    """Each has `what` and `reason`."""
    warnings: Sequence[str]
    notes: Sequence[str]
    """What was done as asked and is worth knowing: ids renumbered, columns that the format cannot carry."""
    bytes_written: int
    seconds: float
    plan: str
    """What is read, what each step makes of it, and what is written, as text."""
