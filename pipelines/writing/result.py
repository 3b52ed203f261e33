"""What `convert`, `process` and `write` return."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gtpipe.perception.model.captures import Skipped
from gtpipe.perception.model.schema import Schema


@dataclass(frozen=True, kw_only=True)
class Result:
    """What a call of `convert`, `process` or `write` read, wrote and skipped."""

    destination: Path | str
    """Where the result is: a `Path`, or the URL of a folder in a bucket."""
    backend: str
    """Where the steps ran: "cpu" or "gpu"."""
    schema: Schema
    """The columns that were written."""
    read: int
    """The number of captures read. A dry run reads none."""
    written: int
    """The number of rows in the result. Steps can drop or multiply rows."""
    resumed: int
    """How many of those rows an interrupted call had already written."""
    splits: Mapping[str, int]
    """The number of rows in each split, if there are splits."""
    skipped: Sequence[Skipped]
    """The files and captures that were left out, each with `what` and `reason`."""
    warnings: Sequence[str]
    """The flaws that were worked around. Each was also issued as a `GtpipeWarning`."""
    notes: Sequence[str]
    """What was done as asked and is worth knowing: ids renumbered, columns that the format cannot carry."""
    bytes_written: int
    """The size of the files that were written."""
    seconds: float
    """How long the call took."""
    plan: str
    """What is read, what each step makes of it, and what is written, as printed by `--dry-run`."""
