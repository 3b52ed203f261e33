"""The four files at the top of a run that gtpipe writes."""

from collections.abc import Iterable, Mapping
from typing import Any

from gtpipe.perception.exporters.solo.origins import Origins
from gtpipe.perception.io.json_fields import JsonObject
from gtpipe.perception.labels.classes import OLDER_TABLE, TABLE_KEY, stated_table
from gtpipe.perception.model import kinds
from gtpipe.perception.model.provenance import PIPELINES_KEY
from gtpipe.perception.model.schema import Column
from gtpipe.perception.readers.solo import record_types
from gtpipe.perception.readers.solo.definitions import ANNOTATIONS, METADATA, METRICS, MIRRORED_KEY, SENSORS, list_key

Used = Mapping[str, Mapping[str, tuple[Any, str | None]]]
"""For each definitions file, the ids that the frames use, each with its `@type` and its column."""
_OBJECT_INFO = record_types.NAMESPACE + record_types.OBJECT_INFO.name
_OBJECT_COUNT = record_types.NAMESPACE + record_types.OBJECT_COUNT.name


def top_files(origins: Origins, used: Used, frames: int, sequences: int) -> dict[str, JsonObject]:
    """The metadata and the definitions, by file name. They are the source's own if its frames are, but for totals."""
    sources = [origins.runs[run].definitions.files for run in origins.run_names]
    files = {}
    for name in (SENSORS, ANNOTATIONS, METRICS):
        own = [source[name] for source in sources if name in source]
        if own and origins.is_verbatim:
            files[name] = _with_older_tables(own[0], used[name], origins) if name == ANNOTATIONS else own[0]
        else:
            files[name] = {list_key(name): _entries(name, own, used[name], origins)}

    metadata = next((source[METADATA] for source in sources if METADATA in source), {})
    if not (metadata and origins.is_verbatim):
        sensors, annotations, metrics = (content.get(list_key(name)) or [] for name, content in files.items())
        metadata = {"unityVersion": "", "perceptionVersion": ""} | metadata
        metadata |= {
            "sensors": [entry["id"] for entry in sensors],
            "metricCollectors": [entry["id"] for entry in metrics],
            "annotators": [{"name": entry["id"], "type": entry.get("@type")} for entry in annotations],
        }
        if origins.pipelines:
            metadata[PIPELINES_KEY] = origins.pipelines
    return files | {METADATA: metadata | {"totalFrames": frames, "totalSequences": sequences}}


def _with_older_tables(file: JsonObject, used: Mapping[str, tuple[Any, str | None]], origins: Origins) -> JsonObject:
    """The definitions with the class tables of an older dataset, whose ids they would not lead to by themselves."""
    columns = {id_: origins.labelers[name] for id_, (_, name) in used.items() if name and name in origins.labelers}
    tables = {id_: stated_table(column) for id_, column in columns.items() if OLDER_TABLE in column.details}
    key = list_key(ANNOTATIONS)
    return file | {key: [entry | tables.get(entry["id"], {}) for entry in file.get(key) or ()]} if tables else file


def _fills_column(entry: JsonObject) -> bool:
    return any(entry.get("@type") == record_types.NAMESPACE + each.name for each, _ in record_types.WRITTEN_AS.values())


def _entries(
    name: str, sources: Iterable[JsonObject], used: Mapping[str, tuple[Any, str | None]], origins: Origins
) -> list[JsonObject]:
    """The entries of one definitions file."""
    known = {entry["id"]: entry for source in reversed(list(sources)) for entry in source.get(list_key(name)) or ()}
    # Custom sensors and the records of frames without a camera are passed on unread, so their definitions stay.
    entries = {id_: entry for id_, entry in known.items() if name != ANNOTATIONS or not _fills_column(entry)}
    for id_, (type_, column) in used.items():
        entry = {"id": id_, "description": ""} | known.get(id_, {}) | {"@type": type_}
        if column and (name == ANNOTATIONS or type_ == _OBJECT_INFO):
            entry = _described(entry, origins.labelers[column])
        elif type_ in (_OBJECT_INFO, _OBJECT_COUNT) and (len(origins.run_names) > 1 or origins.was_processed):
            entry.pop("spec", None)  # a legacy run's label table, whose ids may have changed
        entries[id_] = entry
    return list(entries.values())


def _described(entry: JsonObject, column: Column) -> JsonObject:
    """A definition with the classes, the template and the details of the column that it fills."""
    entry = {key: value for key, value in entry.items() if key not in ("spec", TABLE_KEY, MIRRORED_KEY)}
    if entry["@type"] in (*record_types.DEFINED_WITH_LABELS, _OBJECT_INFO):
        entry["spec"] = [{"label_id": id_, "label_name": label} for id_, label in column.labels.items()]
    if column.kind == kinds.KEYPOINTS:
        entry["template"] = column.details.get("template")
    if column.details.get("mirrored"):
        entry[MIRRORED_KEY] = True
    return entry | stated_table(column)
