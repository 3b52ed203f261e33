"""Reading a dataset's provenance: the records of where it came from and what was done to it."""

from collections.abc import Mapping, Sequence
from typing import Any

Provenance = Sequence[Mapping[str, Any]]
"""JSON records of where the data came from and what was done to it, oldest first."""

PIPELINES_KEY = "gtpipePipelines"
"""In the metadata of a SOLO run that gtpipe wrote."""


def was_processed(provenance: Provenance) -> bool:
    """Whether any step has been applied, so that `metrics` and `extras` may be out of date."""
    return any(pipeline.get("step") for pipeline in pipelines(provenance))


def pipelines(provenance: Provenance) -> list[Mapping[str, Any]]:
    """The pipelines that changed the data, oldest first, including those from before an export to SOLO."""
    found = []
    for record in provenance:
        earlier = run_metadata(record).get(PIPELINES_KEY)
        found += [*(earlier if type(earlier) is list else ()), record.get("pipeline")]
    return [each for each in found if type(each) is dict and (each.get("step") or each.get("keep") is not None)]


def run_metadata(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """The metadata.json of the run that a record describes. Empty for any other record."""
    metadata = files.get("metadata.json") if type(files := record.get("files")) is dict else None
    return metadata if type(metadata) is dict else {}
