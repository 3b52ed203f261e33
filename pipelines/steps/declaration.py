"""How a step is declared: a frozen dataclass whose fields are its settings, with their checks and help.

    class Invert(BuiltInStep, name="invert"):
        '''Invert the colours of an image.'''

        input: str | None = setting("The image. By default, the only one.", default=None)

        def apply(self, flow: Flow) -> None:
            column = flow.pick(self.input, kinds.RGB)
            (255 - Expression.of(flow, column)).put(column, flow.size_of(column), column.element_type)

The docstring and the help of each setting are what `gtpipe steps` and the manual show. `trace/flow.py` lists what
`apply` can do.
"""

import dataclasses
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from typing import Any, ClassVar, Self, dataclass_transform

from gtpipe._arguments import coerce, describe
from gtpipe.errors import PipelineError, suggest
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import match_name
from gtpipe.pipelines.trace import Flow

MAX_SIDE = 32768
OUTPUT_HELP = "The column to write. By default it replaces the input."
Span = float | Sequence[float]
"""The type of a setting that is one number, or [lowest, highest]."""


def setting(help: str, *, default: Any = dataclasses.MISSING, least: float = -math.inf, most: float = math.inf) -> Any:
    """Declare a setting of a step. Its numbers must be finite, and from `least` to `most`."""
    return dataclasses.field(default=default, metadata={"help": help, "bounds": (least, most)})


def side(help: str, *, default: Any = dataclasses.MISSING) -> Any:
    """Declare a setting that is a length in pixels."""
    return setting(help, default=default, least=1, most=MAX_SIDE)


def several(names: str | Sequence[str]) -> Sequence[str]:
    """A setting that is one name or a list of them, as a list."""
    return [names] if isinstance(names, str) else names


def span(value: Span, around: float | None = None) -> tuple[float, float]:
    """A `Span`'s lowest and highest value. One number is just that, or else the reach on both sides of `around`."""
    if isinstance(value, Sequence):
        return value[0], value[1]
    return (value, value) if around is None else (around - abs(value), around + abs(value))


def between(bounds: tuple[float, float], draws: Array) -> Array:
    """Scale draws from [0, 1) to a range."""
    return bounds[0] + (bounds[1] - bounds[0]) * draws


@dataclasses.dataclass(frozen=True)
class TableOf:
    """`Annotated[Mapping[str, int], TableOf(int)]` declares a setting such as `ids = { cat = 1 }`."""

    values: type

    def describe(self, plural: bool) -> str:
        return f"a table of {describe(self.values, plural=True)}"

    def accept(self, table: Any) -> dict[str, Any] | None:
        if not isinstance(table, Mapping):
            return None
        return {str(name): coerce(name, value, self.values) for name, value in table.items()}


def known_settings(table: Mapping[str, Any], known: Iterable[str]) -> dict[str, Any]:
    """Return the table with its settings spelt properly. Raises for an unknown one."""
    names, result = list(known), {}
    for typed, value in table.items():
        name = match_name(str(typed), names)
        if name is None:
            raise PipelineError(f"There is no setting '{typed}'. {suggest(str(typed), names)}")
        if name in result:
            raise PipelineError(f"The setting '{name}' is given twice.")
        result[name] = value
    return result


def plain(value: Any) -> Any:
    """A setting as a JSON value."""
    if isinstance(value, Enum):
        return value.name.lower()
    if isinstance(value, Mapping):
        return {str(name): plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    is_json = isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value))
    return value if is_json else repr(value)


class Step(ABC):
    """Something that a pipeline does to every capture."""

    name: str

    @abstractmethod
    def apply(self, flow: Flow) -> None:
        """Trace the step. Raises a UsageError if the columns do not suit it."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Its settings and their values, as JSON."""


STEPS: dict[str, type["BuiltInStep"]] = {}


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(setting, side))
class BuiltInStep(Step):
    """`class Resize(BuiltInStep, name="resize")` declares a step. Its docstring is its help."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def __init_subclass__(cls, name: str | None = None) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)
        if name in STEPS:
            raise TypeError(f"There is already a step called '{name}'.")
        if name:
            cls.name, STEPS[name] = name, cls

    @classmethod
    def from_table(cls, table: Mapping[str, Any]) -> Self:
        """Make the step from its table in a pipeline, checking the type and bounds of each setting."""
        fields = {field.name: field for field in dataclasses.fields(cls)}
        values = {name: coerce(name, value, fields[name].type) for name, value in known_settings(table, fields).items()}
        for name, field in fields.items():
            if name not in values and field.default is dataclasses.MISSING:
                raise PipelineError(f"It needs the setting '{name}'. {field.metadata['help']}")
            value = values.get(name)
            _check_bounds(name, value, *field.metadata["bounds"])
            if field.type is Span and isinstance(value, tuple) and (len(value) != 2 or value[0] > value[1]):
                raise PipelineError(f"'{name}' must be one number or [lowest, highest], not {list(value)}.")
        return cls(**values)

    def settings(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {name: plain(value) for name, value in values.items() if value is not None}


def _check_bounds(name: str, value: Any, least: float, most: float) -> None:
    for number in value if isinstance(value, tuple) else [value]:
        if isinstance(number, int | float) and not (least <= number <= most and abs(number) < 1e38):
            bounds = {"at least": least, "at most": most}
            limits = [f"{words} {bound:g}" for words, bound in bounds.items() if math.isfinite(bound)]
            raise PipelineError(f"'{name}' must be {' and '.join(limits) or 'a finite float32'}, not {number}.")
