"""Checking a value that a user passed or typed against the annotation of the parameter that takes it."""

import numbers
import types
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import numpy as np

from gtpipe._enums import NamedEnum, match_option
from gtpipe.errors import ArgumentError, ArgumentTypeError

# The singular and the plural.
_WORDS = {
    bool: ("true or false", "booleans"),
    int: ("an integer", "integers"),
    float: ("a number", "numbers"),
    str: ("a string", "strings"),
}


def choices(annotation: Any) -> tuple[Any, ...]:
    """Return the members of a union other than None, or the annotation alone."""
    members = get_args(annotation) if get_origin(annotation) in (Union, types.UnionType) else (annotation,)
    return tuple(member for member in members if member is not types.NoneType)


def describe(annotation: Any, plural: bool = False) -> str:
    """Put an annotation into words, such as "an integer or a list of integers"."""
    words = []
    for choice in choices(annotation):
        if get_origin(choice) is Sequence:
            words.append(f"a list of {describe(get_args(choice)[0], plural=True)}")
        elif get_origin(choice) is Annotated:
            words.append(choice.__metadata__[0].describe(plural))
        elif get_origin(choice) is Literal:
            words.append("one of " + ", ".join(get_args(choice)))
        elif issubclass(choice, NamedEnum):
            words.append("one of " + ", ".join(member.name.lower() for member in choice))
        else:
            words.append(_WORDS[choice][plural])
    return " or ".join(words)


def coerce(name: str, value: Any, annotation: Any) -> Any:
    """Return `value` as the type that `annotation` asks for, or raise an error that names the parameter.

    Lists become tuples. A string becomes the enum member or the `Literal` string that it names, in any case.
    `Annotated[T, rule]` leaves the decision to `rule.accept(value)`, which returns None to refuse.
    """
    if value is None and types.NoneType in get_args(annotation):
        return None
    for choice in choices(annotation):
        try:
            accepted = _accept(value, choice)
        except (ArgumentError, OverflowError) as error:
            raise ArgumentError(f"'{name}': {error}") from None
        if accepted is not None:
            return accepted
    raise ArgumentTypeError(f"'{name}' must be {describe(annotation)}, not {value!r:.80}.")


def checked_integer(name: str, value: object, least: int, most: int = 2**63 - 1) -> int:
    """Return `value` as an int between the bounds, inclusive, or raise an error that names the parameter."""
    number: int = coerce(name, value, int)
    if not least <= number <= most:
        bound = f"at least {least}" if number < least else f"at most {most}"
        raise ArgumentError(f"'{name}' must be {bound}, not {number}.")
    return number


def _accept(value: Any, choice: Any) -> Any:
    """Convert `value` to one member of a union. Return None if its type does not fit."""
    origin = get_origin(choice)
    if origin is Annotated:
        return choice.__metadata__[0].accept(value)
    if origin is Literal:
        return match_option(value, get_args(choice)) if isinstance(value, str) else None
    if origin is Sequence:
        is_array = isinstance(value, np.ndarray) and value.ndim > 0
        if isinstance(value, str | bytes) or not (isinstance(value, Sequence) or is_array):
            return None
        items = tuple(_accept(item, get_args(choice)[0]) for item in value)
        return None if any(item is None for item in items) else items
    if issubclass(choice, NamedEnum):
        return choice(value) if isinstance(value, str | choice) else None
    if isinstance(value, bool | np.bool_):
        return bool(value) if choice is bool else None
    if choice is int and isinstance(value, float) and value.is_integer():
        return int(value)
    wanted = {int: numbers.Integral, float: numbers.Real}.get(choice, choice)
    return choice(value) if isinstance(value, wanted) else None
