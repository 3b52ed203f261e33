"""The SOLO exporter, which puts the rows of each frame together and writes the four files at the top of a run."""

import itertools
import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from gtpipe.errors import DataError, GtpipeError
from gtpipe.perception.dataset import Row
from gtpipe.perception.exporters.common.exporter import Export, Exporter, File, Piece, Records
from gtpipe.perception.exporters.solo.capture_files import CaptureFiles, twin_sensors
from gtpipe.perception.exporters.solo.capture_json import CaptureJson
from gtpipe.perception.exporters.solo.origins import Origins
from gtpipe.perception.io.json_fields import JsonObject
from gtpipe.perception.labels.classes import OLDER_TABLE, TABLE_KEY, stated_table
from gtpipe.perception.model import kinds
from gtpipe.perception.model.provenance import PIPELINES_KEY
from gtpipe.perception.model.schema import Column
from gtpipe.perception.readers.solo import record_types
from gtpipe.perception.readers.solo.definitions import (
    ANNOTATIONS,
    APPROXIMATE_KEY,
    METADATA,
    METRICS,
    MIRRORED_KEY,
    SENSORS,
    list_key,
)
from gtpipe.perception.readers.solo.layout import FrameFile
from gtpipe.perception.views.scenes import SCENES_KEY, Scenes
from gtpipe.perception.views.splits import PART_KEY

Used = dict[str, tuple[Any, str | None]]
"""The ids of one definitions file that the frames use, each with its `@type` and its column."""
_OBJECT_INFO = record_types.NAMESPACE + record_types.OBJECT_INFO.name
_OBJECT_COUNT = record_types.NAMESPACE + record_types.OBJECT_COUNT.name


class Solo(Exporter):
    """Images are written by capture. A frame's JSON holds all its cameras, and is put together at the end."""

    def __init__(self, export: Export) -> None:
        super().__init__(export)
        self._export, self._origins = export, Origins(export)
        self.schema, self._twin_sensors = self._origins.schema, twin_sensors(export.keys())
        if lost := [name for name in export.schema.confirmed() if name not in self.schema]:
            self.notes.append(f"SOLO has no place for these columns, which were left out: {', '.join(lost)}.")
        if self._origins.is_renumbered:
            self.notes.append("The runs' sequences are numbered in a row. Each frame's 'origin' says where it is from.")

    def export(self, capture: Row) -> Piece:
        try:
            files = CaptureFiles(capture, self._origins, self._twin_sensors)
            part = CaptureJson(capture, self._origins, files).part()
        except GtpipeError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise DataError(
                f"Its 'extras' or 'metrics' are not as gtpipe makes them ({error!r}). Leave them out with 'keep'."
            ) from error
        return Piece(files.contents, part)

    def finish(self, records: Records) -> Iterable[File]:
        used: dict[str, Used] = defaultdict(dict)
        lost: Counter[str] = Counter()
        steps: dict[int, list[int]] = defaultdict(list)
        logged = (record for record, _ in records())
        for count, (key, group) in enumerate(itertools.groupby(logged, lambda part: part["key"])):
            parts = list(group)
            frame = _frame(parts) if self._origins.is_verbatim else {"frame": count} | _frame(parts)
            frames: list[Any] = [[*key, frame], *(other for part in parts for other in part["frames"])]
            for sequence, step, content in frames:
                steps[sequence].append(step)
                yield str(FrameFile.as_unity_names_it(sequence, step)), [_text(content)]
            for part in parts:
                lost.update(part["lost"])
                for file, id_, type_, column in part["defined"]:
                    if type(id_) is str:
                        used[file].setdefault(id_, (type_, column))
        written = {column for ids in used.values() for _, column in ids.values()}
        stale = self._origins.successors.keys() - written
        self.schema = self.schema.select(name for name in self.schema if name not in stale)
        files = _top_files(self._origins, used, sum(map(len, steps.values())), len(steps))
        if not self._origins.is_verbatim:
            files[METADATA] = self._with_scenes(files[METADATA])
        for name, content in files.items():
            yield name, [_text(content, indent=2)]

        self.notes += [f"{count:,} {what}." for what, count in lost.items()]
        usual = list(range(len(next(iter(steps.values()), ()))))
        if sorted(steps) != list(range(len(steps))) or any(sorted(each) != usual for each in steps.values()):
            self.notes.append("The sequences have gaps or differ in length. pysolotools stops at the first of these.")

    def _with_scenes(self, metadata: JsonObject) -> JsonObject:
        """The metadata with the scenes and the split, which renumbered or processed frames no longer show."""
        provenance = self._export.provenance
        own = {key: value for key, value in metadata.items() if key != PART_KEY}
        own[SCENES_KEY] = Scenes(provenance).renumbered(self._export.keys(), self._origins.is_renumbered)
        return own | ({PART_KEY: provenance[-1][PART_KEY]} if self._export.is_part else {})


def _frame(parts: list[Any]) -> JsonObject:
    """A frame's JSON from its rows' parts, with the captures and the metrics in their old places.

    Every row has the metrics that belong to no camera, and they are written once.
    """
    captures = [sensor for part in parts for sensor in part["sensors"]]
    for place, capture in sorted((part["capture"] for part in parts), key=_place):
        captures.insert(len(captures) if place is None else place, capture)
    metrics: dict[Any, Any] = {}
    for part in parts:
        repeats: Counter[str] = Counter()
        for place, metric in part["metrics"]:
            identity = place
            if place is None:
                text = json.dumps(metric) if len(parts) > 1 else ""
                repeats[text] += 1
                identity = text, repeats[text]
            metrics.setdefault(identity, (place, metric))
    ordered = [metric for _, metric in sorted(metrics.values(), key=_place)]
    frame: JsonObject = parts[0]["frame"] | {"captures": captures} | ({"metrics": ordered} if ordered else {})
    return frame


def _place(placed: Any) -> float:
    return math.inf if placed[0] is None else float(placed[0])


def _text(content: Any, indent: int | None = None) -> bytes:
    """A JSON file's content. Numbers that are not finite become strings, as Unity writes them."""
    try:
        return json.dumps(content, indent=indent, allow_nan=False).encode()
    except ValueError:
        return json.dumps(json.loads(json.dumps(content), parse_constant=str), indent=indent).encode()


def _top_files(origins: Origins, used: Mapping[str, Used], frames: int, sequences: int) -> dict[str, JsonObject]:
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


def _with_older_tables(file: JsonObject, used: Used, origins: Origins) -> JsonObject:
    """The definitions with the class tables of an older dataset, whose ids they would not lead to by themselves."""
    columns = {id_: origins.labelers[name] for id_, (_, name) in used.items() if name and name in origins.labelers}
    tables = {id_: stated_table(column) for id_, column in columns.items() if OLDER_TABLE in column.details}
    key = list_key(ANNOTATIONS)
    return file | {key: [entry | tables.get(entry["id"], {}) for entry in file.get(key) or ()]} if tables else file


def _entries(name: str, sources: list[JsonObject], used: Used, origins: Origins) -> list[JsonObject]:
    """The entries of one definitions file."""
    known = {entry["id"]: entry for source in reversed(sources) for entry in source.get(list_key(name)) or ()}
    filling = [record_types.NAMESPACE + each.name for each, _ in record_types.WRITTEN_AS.values()]
    # Custom sensors and the records of frames without a camera are passed on unread, so their definitions stay.
    entries = {id_: entry for id_, entry in known.items() if name != ANNOTATIONS or entry.get("@type") not in filling}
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
    entry = {
        key: value for key, value in entry.items() if key not in ("spec", TABLE_KEY, MIRRORED_KEY, APPROXIMATE_KEY)
    }
    if entry["@type"] in (*record_types.DEFINED_WITH_LABELS, _OBJECT_INFO):
        entry["spec"] = [{"label_id": id_, "label_name": label} for id_, label in column.labels.items()]
    if column.kind == kinds.KEYPOINTS:
        entry["template"] = column.details.get("template")
    if column.details.get("mirrored"):
        entry[MIRRORED_KEY] = True
    if column.kind == kinds.INSTANCE and column.details.get(kinds.APPROXIMATE):
        entry[APPROXIMATE_KEY] = True
    return entry | stated_table(column)
