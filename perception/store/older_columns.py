"""What the columns of an older dataset do not state, worked out from its provenance and its names."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from gtpipe.perception.labels.classes import OLDER_TABLE
from gtpipe.perception.model import kinds
from gtpipe.perception.model.links import with_inferred_links
from gtpipe.perception.model.provenance import pipelines
from gtpipe.perception.model.schema import Column, LabelTable

Records = Sequence[Mapping[str, Any]]


def completed(columns: list[Column], entries: Records, provenance: Records) -> list[Column]:
    """Fill in what the columns do not state. `entries` are the columns as they are stored. No value changes."""
    if all("label_table" in entry for entry in entries):
        return columns
    return with_inferred_links(_with_label_table(column, provenance) for column in columns)


def _with_label_table(column: Column, provenance: Records) -> Column:
    # These two tables had only the names that were seen, even in a run that declares its classes.
    is_older = column.labels and column.kind in (kinds.SEMANTIC, kinds.KEYPOINTS)
    details = {**column.details, OLDER_TABLE: True} if is_older else column.details
    return dataclasses.replace(column, label_table=_label_table(column, provenance), details=details)


def _label_table(column: Column, provenance: Records) -> LabelTable:
    for step in reversed(_remappings(provenance)):
        ids, start = step.get("ids"), step.get("renumber_from")
        if type(ids) is dict and not column.labels.items().isdisjoint((id_, name) for name, id_ in ids.items()):
            return LabelTable.EXACT
        if type(start) is int and not ids and min(column.labels, default=None) == start:
            return LabelTable.EXACT if start > 1 else LabelTable.DECLARED
    # The first source of a merge keeps its numbers. A semantic mask's ids were made without gaps.
    files = next((record.get("files") for record in provenance if "format" in record), None)
    lacks_definitions = type(files) is dict and not any("annotation_definitions" in name for name in files)
    is_seen = lacks_definitions and column.kind in (kinds.INSTANCE, *kinds.OBJECT_LISTS)
    return LabelTable.SEEN if is_seen else LabelTable.DECLARED


def _remappings(provenance: Records) -> list[Mapping[str, Any]]:
    steps = [step for each in pipelines(provenance) if type(each.get("step")) is list for step in each["step"]]
    return [step for step in steps if type(step) is dict and step.get("use") == "remap_labels"]
