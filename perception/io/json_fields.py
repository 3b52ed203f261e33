"""Typed values out of parsed JSON, with errors that give the JSON path.

A field is taken from all the objects of a list at once, so that the checks run in C. The object at fault
is looked for only after one of them has failed.
"""

import json
from array import array
from collections.abc import Callable, Mapping
from functools import partial, reduce
from operator import countOf, iadd, itemgetter
from typing import Any, NamedTuple

from gtpipe.perception.io.source_files import Damage

JsonObject = dict[str, Any]

NON_FINITE = ("NaN", "Infinity", "-Infinity")
_REFUSALS = (ValueError, OverflowError)
_INT32_MAX = 2**31 - 1


class ValueType(NamedTuple):
    """A type of JSON value: how a message describes it, and how to check and convert a list of such values.

    `convert` returns the same list where no value changes, and raises ValueError for a wrong value.
    """

    expected: str
    convert: Callable[[list[Any]], list[Any]]


def _all_are(wanted: type, values: list[Any]) -> bool:
    return countOf(map(type, values), wanted) == len(values)


def _strings(values: list[Any]) -> list[Any]:
    if not _all_are(str, values):
        raise ValueError
    "".join(values).encode()  # JSON can spell half a surrogate pair, which Arrow cannot hold.
    return values


def _numbers(values: list[Any]) -> list[Any]:
    if _all_are(float, values):
        return values
    if not all(type(value) in (int, float) or value in NON_FINITE for value in values):
        raise ValueError
    return list(map(float, values))


def _integer(low: int, high: int, pack: Callable[[list[int]], object]) -> ValueType:
    """Make an integer type. `pack` raises for a value out of range, several times sooner than `min` and `max`."""

    def convert(values: list[Any]) -> list[Any]:
        if not _all_are(int, values):
            if not all(number.is_integer() for number in _numbers(values)):
                raise ValueError
            values = list(map(int, values))
        pack(values)
        return values

    return ValueType(f"an integer from {low} to {high}", convert)


def vector(length: int, element: ValueType) -> ValueType:
    """Make the type of a list of exactly that length."""

    def convert(values: list[Any]) -> list[Any]:
        if not _all_are(list, values) or countOf(map(len, values), length) < len(values):
            raise ValueError
        flat: list[Any] = reduce(iadd, values, [])
        converted = element.convert(flat)
        if converted is flat:
            return values
        return [converted[start : start + length] for start in range(0, len(flat), length)]

    return ValueType(f"a list of {length} values, each {element.expected}", convert)


def list_of(element: ValueType) -> ValueType:
    """Make the type of a list of any length."""

    def convert(values: list[Any]) -> list[Any]:
        if not _all_are(list, values):
            raise ValueError
        flat: list[Any] = reduce(iadd, values, [])
        return values if element.convert(flat) is flat else list(map(element.convert, values))

    return ValueType(f"a list, each value {element.expected}", convert)


def or_null(value_type: ValueType) -> ValueType:
    """Make a type that also allows null."""

    def convert(values: list[Any]) -> list[Any]:
        try:
            return value_type.convert(values)
        except ValueError:
            return [None if value is None else value_type.convert([value])[0] for value in values]

    return ValueType(value_type.expected, convert)


def choice(meanings: Mapping[str, Any]) -> ValueType:
    """Make the type of a string among the lower-case `meanings`, in any case. It converts to its meaning."""

    def convert(values: list[Any]) -> list[Any]:
        names = [value.strip().casefold() for value in _strings(values)]
        if not meanings.keys() >= set(names):
            raise ValueError
        return [meanings[name] for name in names]

    return ValueType(f"one of {', '.join(meanings)}", convert)


TEXT = ValueType("a string", _strings)
NUMBER = ValueType("a number", _numbers)
INTEGER = _integer(-_INT32_MAX - 1, _INT32_MAX, partial(array, "i"))
NATURAL = _integer(0, _INT32_MAX, lambda values: (array("i", values), array("I", values)))
VECTOR2, VECTOR3, QUATERNION = (vector(length, NUMBER) for length in (2, 3, 4))
COLOR = vector(4, _integer(0, 255, bytes))


def _wrong(place: str, expected: str, value: Any) -> Damage:
    shown = {dict: "an object", list: "a nested list"}
    if type(value) is dict or (type(value) is list and any(type(item) in shown for item in value)):
        return Damage(f"{place} should be {expected}, but is {shown[type(value)]}")
    text = json.dumps(value)
    return Damage(f"{place} should be {expected}, but is {text if len(text) <= 60 else text[:57] + '...'}")


class Node:
    """A JSON object, and its path in the file."""

    __slots__ = ("fields", "place")

    def __init__(self, value: Any, place: str = "") -> None:
        if type(value) is not dict:
            raise _wrong(place or "the top value", "an object", value)
        self.fields: JsonObject = value
        self.place = place

    def place_of(self, key: str) -> str:
        """Return the path of one of its fields."""
        return f"{self.place}.{key}" if self.place else key

    def required(self, key: str, value_type: ValueType) -> Any:
        """Return a field's value. Raises Damage if it is absent or of another type."""
        if key not in self.fields:
            raise Damage(f"{self.place_of(key)} is missing")
        try:
            return value_type.convert([self.fields[key]])[0]
        except _REFUSALS:
            raise _wrong(self.place_of(key), value_type.expected, self.fields[key]) from None

    def optional(self, key: str, value_type: ValueType) -> Any:
        """Return a field's value, or None if it is absent or null."""
        return None if self.fields.get(key) is None else self.required(key, value_type)

    def objects(self, key: str) -> "Objects":
        """Return a field that is a list of objects. Unity leaves an empty one out."""
        value = self.fields.get(key)
        return Objects([] if value is None else value, self.place_of(key))


class Objects:
    """A JSON list of objects, and its path in the file."""

    __slots__ = ("items", "place")

    def __init__(self, value: Any, place: str) -> None:
        if type(value) is not list:
            raise _wrong(place, "a list", value)
        self.items: list[JsonObject] = value
        self.place = place
        if not _all_are(dict, value):
            self.nodes()  # raises for the first that is no object

    def nodes(self) -> list[Node]:
        """Return each object with its path."""
        return [Node(item, f"{self.place}[{index}]") for index, item in enumerate(self.items)]

    def required(self, key: str, value_type: ValueType) -> list[Any]:
        """Return a field's value in each object. Raises Damage if one lacks it."""
        try:
            return value_type.convert(list(map(itemgetter(key), self.items)))
        except (KeyError, *_REFUSALS):
            return [node.required(key, value_type) for node in self.nodes()]

    def optional(self, key: str, value_type: ValueType) -> list[Any]:
        """Return a field's value in each object, with None where it is absent or null."""
        values = [item.get(key) for item in self.items]
        if values.count(None) == len(values):
            return values
        try:
            return value_type.convert(values)
        except _REFUSALS:
            return [node.optional(key, value_type) for node in self.nodes()]
