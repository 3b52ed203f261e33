"""The SOLO exporter, which puts the rows of each frame together."""

import itertools
import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from gtpipe.errors import DataError
from gtpipe.perception.dataset import Row
from gtpipe.perception.exporters.common.exporter import Export, Exporter, File, Piece, Records
from gtpipe.perception.exporters.solo.capture_files import CaptureFiles, twin_sensors
from gtpipe.perception.exporters.solo.capture_json import CaptureJson
from gtpipe.perception.exporters.solo.origins import Origins
from gtpipe.perception.exporters.solo.top_files import top_files
from gtpipe.perception.io.json_fields import JsonObject
from gtpipe.perception.readers.solo.definitions import METADATA
from gtpipe.perception.readers.solo.layout import FrameFile
from gtpipe.perception.views.scenes import SCENES_KEY, Scenes
from gtpipe.perception.views.splits import PART_KEY


class Solo(Exporter):
    """Images are written by capture. A frame's JSON holds all its cameras, and is put together at the end."""

    name = "solo"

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
        except DataError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise DataError(
                f"Its 'extras' or 'metrics' are not as gtpipe makes them ({error!r}). Leave them out with 'keep'."
            ) from error
        return Piece(files.contents, part)

    def finish(self, records: Records) -> Iterable[File]:
        used: dict[str, dict[str, tuple[Any, str | None]]] = defaultdict(dict)
        lost: Counter[str] = Counter()
        steps: dict[int, list[int]] = defaultdict(list)
        for count, (key, group) in enumerate(itertools.groupby(records(), lambda part: part["key"])):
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
        files = top_files(self._origins, used, sum(map(len, steps.values())), len(steps))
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
