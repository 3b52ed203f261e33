"""Questions about the records of where a dataset came from."""

from collections.abc import Mapping, Sequence
from typing import Any

PIPELINES_KEY = "gtpipePipelines"
"""In the metadata of a SOLO run that gtpipe wrote."""


def was_processed(provenance: Sequence[Mapping[str, Any]]) -> bool:
    """Whether any step has been applied, so that `metrics` and `extras` may be out of date."""
    return any(pipeline.get("step") for pipeline in pipelines(provenance))


def pipelines(provenance: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Those that changed anything, oldest first, even where the data has been SOLO in between."""
    found = []
    for record in provenance:
        metadata = files.get("metadata.json") if type(files := record.get("files")) is dict else None
        earlier = metadata.get(PIPELINES_KEY) if type(metadata) is dict else None
        found += [*(earlier if type(earlier) is list else ()), record.get("pipeline")]
    return [each for each in found if type(each) is dict and (each.get("step") or each.get("keep") is not None)]
