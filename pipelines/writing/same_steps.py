"""Checking that the rows to be added to a dataset have been through the steps that its own have."""

import dataclasses
import json
from typing import Any

from gtpipe.errors import ArgumentError
from gtpipe.perception.model.location import Location
from gtpipe.perception.model.provenance import Provenance, pipelines
from gtpipe.perception.views.addition import OR_MERGE
from gtpipe.perception.views.capture_samples import changes_captures
from gtpipe.pipelines.steps.declaration import STEPS, plain


def check_same_steps(path: Location, stored: Provenance, new: Provenance) -> None:
    """Raise unless both record the same steps with the same settings."""
    old_steps, new_steps = _applied(stored), _applied(new)
    if old_steps.keys() != new_steps.keys():
        old_words, new_words = (", ".join(each.values()) or "no steps" for each in (old_steps, new_steps))
        new_words = "those with other settings" if new_words == old_words else new_words
        raise ArgumentError(
            f"The rows of {path} went through {old_words}, but the new ones through {new_words}. "
            f"Add them with the command and the pipeline that made the dataset. {OR_MERGE}"
        )


def _applied(provenance: Provenance) -> dict[str, str]:
    """Map the steps of each pipeline that changed the captures, as JSON, to their names."""
    found = {}
    for listed in (each["step"] for each in pipelines(provenance) if type(each.get("step")) is list):
        if steps := [_with_defaults(step) for step in listed if changes_captures(step)]:
            found[json.dumps(steps, sort_keys=True)] = ", ".join(str(step.get("use")) for step in steps)
    return found


def _with_defaults(step: dict[str, Any]) -> dict[str, Any]:
    """A setting that is newer than a dataset is not recorded there, and its default keeps the step as it was."""
    fields = dataclasses.fields(declared) if (declared := STEPS.get(str(step.get("use")))) else ()
    return {field.name: plain(field.default) for field in fields if field.default is not dataclasses.MISSING} | step
