"""One capture, read for checking."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from gtpipe.errors import ArgumentError, DataError, GtpipeError, StorageError
from gtpipe.perception.io.buckets.bucket import BucketError
from gtpipe.perception.io.json_fields import JsonObject
from gtpipe.perception.labels.hierarchy import descendants
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Source
from gtpipe.perception.model.kinds import Kind
from gtpipe.perception.model.links import camera_of
from gtpipe.perception.model.schema import Column
from gtpipe.perception.model.values import python_value
from gtpipe.perception.readers.solo.columns import EXTRAS, METRICS
from gtpipe.pipelines.inspect.validation.applied_steps import AppliedSteps


class Capture:
    """Every tensor is decoded. One that is damaged is noted, and then treated as absent."""

    def __init__(self, source: Source, row: int, applied: AppliedSteps) -> None:
        self.schema, self.applied = source.schema, applied
        self.checked: set[str] = set()
        """The checks that could be made."""
        self.is_stored = source.format == "arrow"
        captures = source.read([row], list(source.schema.confirmed()))
        self.values: dict[str, Any] = {
            name: python_value(self.schema[name], captures.records[name][0]) for name in captures.records.column_names
        }
        self.unreadable: dict[str, GtpipeError] = {}
        for name, [cell] in captures.tensors.items():
            try:
                self.values[name] = cell and cell.read()
            except BucketError:
                raise
            except (DataError, StorageError) as error:
                if str(error) not in map(str, self.unreadable.values()):  # rgb and alpha are one file
                    self.unreadable[name] = error

    def of_kind(self, *wanted: Kind) -> Iterator[tuple[Column, Any]]:
        """The columns that have a value here."""
        for column in self.schema.of_kind(*wanted):
            if self.values.get(column.name) is not None:
                yield column, self.values[column.name]

    def camera_of(self, column: Column) -> JsonObject | None:
        """Its camera's record. None also where it is not known which camera that is."""
        try:
            camera = camera_of(column, self.schema.values())
        except ArgumentError:
            return None
        return self.values.get(camera.name) if camera else None

    @functools.cached_property
    def source_capture(self) -> JsonObject:
        """What is left of Unity's record of the capture. Empty for other data."""
        extras = self.values.get(EXTRAS)
        capture = extras.get("@capture") if type(extras) is dict else None
        return capture if type(capture) is dict else {}

    @functools.cached_property
    def object_info(self) -> dict[int, JsonObject]:
        """What Unity's object info says of each object beyond the columns."""
        listed = (each for metric in objects_in(self.values.get(METRICS)) for each in objects_in(metric.get("values")))
        found: dict[int, JsonObject] = {}
        for each in listed:
            if type(each.get("instanceId")) is int:
                found.setdefault(each["instanceId"], {}).update(each)
        return found

    @functools.cached_property
    def children(self) -> dict[int, list[int]] | None:
        """By the parent's id. None if nothing tells which objects have children."""
        found: dict[int, list[int]] = defaultdict(list)
        for _, parents in self.of_kind(kinds.HIERARCHY):
            for parent in filter(None, parents):
                found[parent["instance_id"]] += parent["children"] or ()
        # A dataset that was written without the column has the same in its metrics.
        for id_, info in self.object_info.items():
            if type(parent := info.get("parentInstanceId")) is int:
                found[parent].append(id_)
            if type(children := info.get("childrenInstanceIds")) is list:
                found[id_] += [child for child in children if type(child) is int]
        return dict(found) or None

    @functools.cached_property
    def _descendants(self) -> dict[int, list[int]]:
        return descendants({"instance_id": id_, "children": own} for id_, own in (self.children or {}).items())

    def descendants(self, id_: int) -> set[int]:
        return set(self._descendants.get(id_, ()))


def objects_in(value: Any) -> list[JsonObject]:
    return [each for each in value if type(each) is dict] if type(value) is list else []
