"""Checking a value that a user passed or typed against the annotation of the parameter that takes it."""

import numbers
import types
from collections.abc import Sequence
from typing import Annotated, Any, Union, get_args, get_origin

import numpy as np

from gtpipe._enums import NamedEnum
from gtpipe.errors import ArgumentError, ArgumentTypeError

_WORDS = {
    bool: ("true or false", "truth values"),
    int: ("a whole number", "whole numbers"),
    float: ("a number", "numbers"),
    str: ("text", "texts"),
}


def choices(annotation: Any) -> tuple[Any, ...]:
    """The members of a union other than None, or the annotation alone."""
    members = get_args(annotation) if get_origin(annotation) in (Union, types.UnionType) else (annotation,)
    return tuple(member for member in members if member is not types.NoneType)


def describe(annotation: Any, plural: bool = False) -> str:
    """An annotation in words."""
    words = []
    for choice in choices(annotation):
        if get_origin(choice) is Sequence:
            words.append(f"a list of {describe(get_args(choice)[0], plural=True)}")
        elif get_origin(choice) is Annotated:
            words.append(choice.__metadata__[0].describe(plural))
        elif issubclass(choice, NamedEnum):
            words.append("one of " + ", ".join(member.name.lower() for member in choice))
        else:
            words.append(_WORDS[choice][plural])
    return " or ".join(words)


def coerce(name: str, value: Any, annotation: Any) -> Any:
    """`value` as the type that `annotation` asks for. Lists become tuples, and names enum members.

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


def _accept(value: Any, choice: Any) -> Any:
    if get_origin(choice) is Annotated:
        return choice.__metadata__[0].accept(value)
    if get_origin(choice) is Sequence:
        if isinstance(value, str | bytes) or not (isinstance(value, Sequence) or _is_vector(value)):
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


def _is_vector(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 1
