"""What a check yields, and what `validate` returns."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Final, Literal, NamedTuple

import numpy as np

from gtpipe.errors import GtpipeError
from gtpipe.perception.io.buckets.bucket import BucketError
from gtpipe.perception.io.source_files import DamagedFileError, Fault
from gtpipe.perception.model.captures import Key
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column

Severity = Literal["error", "note"]

MOST_KEPT = 100_000
"""How many findings of one check and severity are listed."""


@dataclass(frozen=True)
class Finding:
    """Something that is wrong or, as a note, that looks wrong and may be meant.

    Attributes:
        check: The name of the check that found it, such as `"box_misses_mask"`.
        message: What was found.
        severity: `"error"` or `"note"`.
        column: The column that it is about, if any.
        instance_id: The object that it is about, if any.
        capture: The capture's run, sequence, step and sensor. None for a file, a run or the whole dataset.
        row: The capture's row in its source.
    """

    check: str
    message: str
    severity: Severity = "error"
    column: str | None = None
    instance_id: int | None = None
    capture: Key | None = None
    row: int | None = None

    def to_json(self) -> dict[str, Any]:
        """Return the fields as JSON values."""
        return vars(self) | {"capture": self.capture and self.capture._asdict()}


@dataclass(frozen=True)
class Coverage:
    """On how many captures a check could be made. It has not passed on the others.

    Attributes:
        check: The check's name.
        captures: The number of captures on which it was made.
        needs: What a capture must have for it, in words.
    """

    check: str
    captures: int
    needs: str


@dataclass(frozen=True)
class Validation:
    """The result of `validate`.

    Attributes:
        captures: The number of captures checked.
        errors: The number of errors.
        notes: The number of notes.
        findings: The first 100,000 of each check and severity. Those about no single capture come first, and the
            others in row order.
        coverage: An entry for each check that needs certain columns.
    """

    captures: int
    errors: int
    notes: int
    findings: Sequence[Finding]
    coverage: Sequence[Coverage] = ()

    @property
    def ok(self) -> bool:
        """Whether there is no error."""
        return not self.errors

    def to_json(self) -> dict[str, Any]:
        """Return what `gtpipe validate --json` prints."""
        findings, coverage = [each.to_json() for each in self.findings], list(map(asdict, self.coverage))
        return {"ok": self.ok, **vars(self), "findings": findings, "coverage": coverage}


class Problem(NamedTuple):
    """What a check found in a capture. It becomes a `Finding` once the check and the capture are added."""

    message: str
    column: Column
    instance_id: int | None = None
    is_note: bool = False

    def as_finding(self, check: str, capture: Key, row: int) -> Finding:
        severity: Severity = "note" if self.is_note else "error"
        return Finding(check, self.message, severity, self.column.name, self.instance_id, capture, row)


CHECKED: Final = None
"""A check yields this when the capture has what it needs, so that the capture counts in its `Coverage`."""

Results = Iterator[Problem | None]
"""What a check yields: problems, and CHECKED."""


def damage(error: GtpipeError, row: int | None = None, key: Key | None = None, column: str | None = None) -> Finding:
    """Make a finding of an error in reading. A bucket that fails says nothing about the data, so that is raised."""
    if isinstance(error, BucketError):
        raise error
    check, message = "unreadable_file", str(error)
    if isinstance(error, DamagedFileError):
        check = "wrong_size" if error.fault is Fault.WRONG_SIZE else check
        message = f"{error.path}: {error.cause}."
    return Finding(check, message, "error", column, None, key, row)


def box_text(edges: Array) -> str:
    """Describe a box as in "31x28 at (41, 60)"."""
    left, top, right, bottom = np.round(edges, 2)
    return f"{right - left:g}x{bottom - top:g} at ({left:g}, {top:g})"
