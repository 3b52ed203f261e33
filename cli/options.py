"""Making the options of commands from the parameters of their Python functions."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args, get_origin

from typer import Option

from gtpipe.cli.flags import REPEATED, flag_for
from gtpipe.errors import ArgumentError
from gtpipe.pipelines.writing.options import descriptions

_Command = Callable[..., None]

_METAVARS = {
    "to": "FORMAT",
    "split": "NAME=SHARE,...",
    "classes": "FILE|a,b,c",
    "where": "SQL",
    "pick": "COLUMN",
    "tensors": "FIELD=TYPE:SHAPE",
    "kinds": "COLUMN=KIND",
    "images": "FOLDER",
    "export": "FOLDER",
    "column": "COLUMN",
    "rename": "THEIRS=OURS",
    "sigmas": "N,...",
    "ray_address": "HOST:PORT|auto",
}
_NUMBERS = int, float, int | None, float | None


def with_options(options: type) -> Callable[[_Command], _Command]:
    """Decorate a command, so that its `**options` are the keyword parameters of an options class."""

    def decorate(command: _Command) -> _Command:
        *own, _ = inspect.signature(command).parameters.values()
        described = descriptions(options)
        shared = [
            _as_option(parameter, described.get(name, "").partition(" In Python,")[0])
            for name, parameter in inspect.signature(options).parameters.items()
            if parameter.kind is parameter.KEYWORD_ONLY and name != "progress"
        ]
        vars(command)["__signature__"] = inspect.Signature([*own, *shared])
        return command

    return decorate


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The options that were typed, or that have a default on the command line."""
    return {name: value for name, value in options.items() if value is not None}


def as_keywords(options: dict[str, Any]) -> dict[str, Any]:
    """Convert the parsed options to what the Python function takes."""
    pairs = [pair.rpartition("=") for pair in options["kinds"] or ()]
    if not all(column for column, _, _ in pairs):
        raise ArgumentError("--kind takes COLUMN=KIND, as in --kind photo=rgb.")
    return given(options) | {"kinds": {column.strip(): kind for column, _, kind in pairs}}


def _as_option(parameter: inspect.Parameter, help: str) -> inspect.Parameter:
    """Annotate a parameter for Typer. All but flags and numbers are passed on as typed, for the API to check."""
    name, kind = parameter.name, parameter.annotation
    literals = [each for each in (kind, *get_args(kind)) if get_origin(each) is Literal]
    metavar = "|".join(get_args(literals[0])) if literals else _METAVARS.get(name, "N" if kind in _NUMBERS else None)
    option = Option(flag_for(name), metavar=metavar, help=help)
    if name in REPEATED:
        return parameter.replace(annotation=Annotated[list[str] | None, option], default=None)
    parsed_as = kind if kind in (bool, *_NUMBERS) else str | None
    return parameter.replace(annotation=Annotated[parsed_as, option])
