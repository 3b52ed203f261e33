"""A column's objects as SOLO's JSON again, with the custom fields that `extras` kept of them."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gtpipe.perception.io.json_fields import JsonObject, ValueType
from gtpipe.perception.readers.solo import record_types
from gtpipe.perception.readers.solo.record_types import Field


def as_solo(
    objects: Iterable[Mapping[str, Any]], fields: Sequence[Field], custom: Sequence[JsonObject], each: JsonObject
) -> list[JsonObject]:
    """A list of SOLO's objects, without those that lack a required value.

    `custom` has single objects' extra fields, which are joined by id since steps may have removed objects. `each`
    has those that all share.
    """
    waiting: dict[Any, deque[JsonObject]] = defaultdict(deque)
    for rest in custom:
        waiting[rest[fields[0].key]].append(rest)
    results = []
    for found in objects:
        own = waiting.get(found[str(fields[0].into)])
        rest, result = own.popleft() if own else {}, {}
        if record_types.NAME_OR_NULL in fields and found["label_id"] is None and found["label"] is None:
            found = {**found, "label_id": record_types.UNMATCHED[0]}
        for field in fields:
            value = _value(found, field, rest)
            if value is not None or field is record_types.NAME_OR_NULL:
                result[field.key] = value
            elif not field.is_optional:
                break
        else:
            results.append(result | each | {key: value for key, value in rest.items() if key not in result})
    return results


def _value(found: Mapping[str, Any], field: Field, rest: JsonObject) -> Any:
    if not isinstance(field.into, str):
        parts = [found[name] for name in field.into]
        return None if None in parts else parts
    if isinstance(field.holds, ValueType):
        return found[field.into]
    return as_solo(found[field.into] or (), field.holds, rest.get(field.key, ()), {})


def object_info(rests: Sequence[JsonObject], instances: Iterable[Mapping[str, Any]]) -> list[JsonObject]:
    """RenderedObjectInfo's objects, from what the masks' lists did not say of them and what they did."""
    listed = {each["instance_id"]: each for each in reversed(list(instances))}
    required = {field.key for field in record_types.OBJECT_INFO.fields if not field.is_optional}
    results = []
    for rest in rests:
        own = listed.get(rest[record_types.INSTANCE_ID.key], {})
        identity = [] if record_types.LABEL_ID.key in rest else [record_types.LABEL_ID, record_types.INSTANCE_COLOR]
        held = [*identity, record_types.VISIBLE_PIXELS]
        result = {field.key: own[str(field.into)] for field in held if own.get(str(field.into)) is not None} | rest
        if result.keys() >= required:
            results.append(result)
    return results
