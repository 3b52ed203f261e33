"""How a step is declared: a frozen dataclass whose fields are its settings, with their checks and help.

    class Invert(BuiltInStep, name="invert"):
        '''Invert the colours of an image.'''

        input: str | None = setting("The image. By default, the only one.", default=None)

        def apply(self, flow: Flow) -> None:
            column = flow.pick(self.input, kinds.RGB)
            write_pixels(flow, 255 - read_pixels(flow, column), column, flow.size_of(column), column.element_type)

The docstring and the help of each setting are what `gtpipe steps` and the manual show. `trace/flow.py` lists what
`apply` can do.
"""

import contextlib
import dataclasses
import functools
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import Any, ClassVar, Self, dataclass_transform

from gtpipe._arguments import coerce, describe
from gtpipe.errors import PipelineError, UsageError, suggest
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.location import Location
from gtpipe.perception.model.schema import match_name
from gtpipe.pipelines.trace import Flow
from gtpipe.pipelines.trace.rng import SameFor

MAX_SIDE = 32768
OUTPUT_HELP = "The column to write. By default it replaces the input."
Span = float | Sequence[float]
"""The type of a setting that is one number, or [lowest, highest]."""
OptionalSpan = Span | None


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


def log_between(bounds: tuple[float, float], draws: Array) -> Array:
    """As `between`, but evenly on a logarithmic scale, so that a factor is as likely as its inverse."""
    return bounds[0] * (bounds[1] / bounds[0]) ** draws


def between(bounds: tuple[float, float], draws: Array) -> Array:
    """Scale draws from [0, 1) to a range."""
    return bounds[0] + (bounds[1] - bounds[0]) * draws


def checked_color(name: str, color: int | Sequence[int]) -> tuple[int, ...]:
    """A setting that is a grey level or [r, g, b], as one number or three."""
    levels = (color,) if isinstance(color, int) else tuple(color)
    if len(levels) not in (1, 3):
        raise PipelineError(f"'{name}' must be one number or three, not {len(levels)}.")
    return levels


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
    if isinstance(value, Step):
        return {"use": value.name, **value.settings()}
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


@contextlib.contextmanager
def blaming_step(place: str) -> Iterator[None]:
    """Turn a UsageError into a PipelineError that begins with the place, such as "step 2 (crop)"."""
    try:
        yield
    except UsageError as error:
        raise PipelineError(f"{place}: {error}") from error.__cause__


class Step(ABC):
    """Something that a pipeline does to every capture."""

    name: str
    same_for: SameFor | None = None
    moves_labels: ClassVar[bool] = False
    """Whether its draws move objects, so that all captures of a clip or a stereo pair need the same."""

    @abstractmethod
    def apply(self, flow: Flow) -> None:
        """Trace the step. Raises a UsageError if the columns do not suit it."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Its settings and their values, as JSON."""

    def trace(self, flow: Flow) -> None:
        """What the plan calls: `apply`, with whatever a family of steps does around it."""
        with self.drawing(flow):
            self.apply(flow)

    def drawing(self, flow: Flow) -> contextlib.AbstractContextManager[None]:
        """The block in which its draws are shared as `same_for` says."""
        return flow.rng.shared(self.same_for, any(part.moves_labels for part in self.parts()))

    def for_new_job(self) -> "Step":
        """The step without what it has read from files for an earlier job."""
        return self

    def for_samples(self, views: Sequence[str], stride: int) -> "Step":
        """The step as a loader runs it whose samples have these views, and frames that many steps apart."""
        return self

    def for_classes(self) -> "Step | None":
        """The part of the step that renames or removes whole classes, if it has one."""
        return None

    def sources(self) -> Sequence[Location]:
        """The paths of the sources that it reads beside the job's."""
        return ()

    def fingerprint(self) -> str | None:
        """A string that changes with whatever decides its result beside its settings. None if that cannot be known."""
        return ""

    def keeps_size(self, flow: Flow) -> bool:
        """Whether it leaves the frames of this flow at their size."""
        return True

    def parts(self) -> Iterator["Step"]:
        """The step, and those inside it."""
        yield self


STEPS: dict[str, type["BuiltInStep"]] = {}


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(setting, side))
class BuiltInStep(Step):
    """`class Resize(BuiltInStep, name="resize")` declares a step. Its docstring is its help.

    Users make the same class as `gtpipe.steps.Resize(width=512)`.
    """

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def __init_subclass__(cls, name: str | None = None) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)
        unchecked = cls.__init__

        @functools.wraps(unchecked)
        def checking(self: "BuiltInStep", /, *args: Any, **table: Any) -> None:
            if args:
                raise PipelineError(f"Give each setting by its name, as in {cls.__name__}(name=value).")
            unchecked(self, **_checked_settings(cls, table))

        cls.__init__ = checking  # type: ignore[method-assign, assignment]
        if name in STEPS:
            raise TypeError(f"There is already a step called '{name}'.")
        if name:
            cls.name, STEPS[name] = name, cls

    @classmethod
    def with_paths_from(cls, folder: Path, table: Mapping[str, Any]) -> Mapping[str, Any]:
        """Make the relative paths in the step's table start at the folder of the pipeline's file."""
        return table

    @classmethod
    def from_table(cls, table: Mapping[str, Any]) -> Self:
        """Make the step from its table in a pipeline."""
        return cls(**{str(key): value for key, value in table.items()})

    def settings(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {name: plain(value) for name, value in values.items() if value is not None}


def public_classes() -> dict[str, type[BuiltInStep]]:
    """Each step by its name in `gtpipe.steps`, which is its name in a pipeline in CamelCase."""
    named = {}
    for name, step in STEPS.items():
        camel_case = name.title().replace("_", "")
        named[step.__name__ if step.__name__.lower() == camel_case.lower() else camel_case] = step
    return named


def _checked_settings(step: type[BuiltInStep], table: Mapping[str, Any]) -> dict[str, Any]:
    """The settings as their declared types. Raises for one that is unknown, missing or out of its bounds."""
    fields = {field.name: field for field in dataclasses.fields(step)}
    values = {name: coerce(name, value, fields[name].type) for name, value in known_settings(table, fields).items()}
    for name, field in fields.items():
        if name not in values and field.default is dataclasses.MISSING:
            raise PipelineError(f"It needs the setting '{name}'. {field.metadata['help']}")
        value = values.get(name)
        _check_bounds(name, value, *field.metadata["bounds"])
        is_span = field.type is Span or field.type is OptionalSpan
        if is_span and isinstance(value, tuple) and (len(value) != 2 or value[0] > value[1]):
            raise PipelineError(f"'{name}' must be one number or [lowest, highest], not {list(value)}.")
    return values


def _check_bounds(name: str, value: Any, least: float, most: float) -> None:
    for number in value if isinstance(value, tuple) else [value]:
        if isinstance(number, int | float) and not (least <= number <= most and abs(number) < 1e38):
            bounds = {"at least": least, "at most": most}
            limits = [f"{words} {bound:g}" for words, bound in bounds.items() if math.isfinite(bound)]
            raise PipelineError(f"'{name}' must be {' and '.join(limits) or 'a finite float32'}, not {number}.")
