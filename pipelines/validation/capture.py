"""One capture, read for checking."""

import functools
from collections.abc import Iterator
from typing import Any

from gtpipe.errors import DataError, GtpipeError, StorageError
from gtpipe.perception import kinds
from gtpipe.perception.buckets.bucket import BucketError
from gtpipe.perception.captures import Source
from gtpipe.perception.element_type import Array
from gtpipe.perception.formats.fields import JsonObject
from gtpipe.perception.formats.solo.columns import EXTRAS, METRICS
from gtpipe.perception.kinds import Kind
from gtpipe.perception.schema import Column
from gtpipe.perception.values import python_value


class Capture:
    """Every tensor is decoded. One that is damaged is noted, and then treated as absent."""

    def __init__(self, source: Source, row: int, is_processed: bool) -> None:
        self.schema, self.is_processed = source.schema, is_processed
        self.is_stored = source.format == "arrow"
        captures = source.read([row], [name for name in source.schema if name not in source.unconfirmed])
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

    def maps(self, *wanted: Kind) -> Iterator[tuple[Column, Array]]:
        """The same, for tensors that still have one value a pixel."""
        return ((column, values) for column, values in self.of_kind(*wanted) if values.ndim == 2 and values.size)

    @functools.cached_property
    def camera(self) -> JsonObject | None:
        return next((camera for _, camera in self.of_kind(kinds.CAMERA)), None)

    @functools.cached_property
    def source_capture(self) -> JsonObject:
        """What is left of SOLO's record of the capture."""
        extras = self.values.get(EXTRAS)
        capture = extras.get("@capture") if type(extras) is dict else None
        return capture if type(capture) is dict else {}

    @functools.cached_property
    def object_info(self) -> dict[int, JsonObject]:
        """What Unity's object info says of each object beyond the columns, such as its children."""
        listed = (each for metric in objects_in(self.values.get(METRICS)) for each in objects_in(metric.get("values")))
        found: dict[int, JsonObject] = {}
        for each in listed:
            if type(each.get("instanceId")) is int:
                found.setdefault(each["instanceId"], {}).update(each)
        return found


def objects_in(value: Any) -> list[JsonObject]:
    return [each for each in value if type(each) is dict] if type(value) is list else []
