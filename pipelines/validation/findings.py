"""What `validate` reports."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from gtpipe.perception.captures import Key

Severity = Literal["error", "note"]


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong; or, as a note, that looks wrong and is meant."""

    check: str
    message: str
    severity: Severity = "error"
    column: str | None = None
    instance_id: int | None = None
    capture: Key | None = None
    """None for a file, or for the dataset as a whole."""
    row: int | None = None

    def to_json(self) -> dict[str, Any]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return fields | {"capture": self.capture and self.capture._asdict()}


@dataclass(frozen=True)
class Validation:
    """Findings in row order, after those of no capture."""

    captures: int
    errors: int
    notes: int
    findings: Sequence[Finding]
    """Of each check and severity the first 100,000. `errors` and `notes` count all."""

    @property
    def ok(self) -> bool:
        return not self.errors

    def to_json(self) -> dict[str, Any]:
        counts = {"ok": self.ok, "captures": self.captures, "errors": self.errors, "notes": self.notes}
        return counts | {"findings": [finding.to_json() for finding in self.findings]}
