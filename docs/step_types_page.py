"""Writes gtpipe/steps.pyi, from which mypy and editors know the steps' settings.

The declarations themselves would not do: a setting that a step holds as an enum is given as a string.
"""

import dataclasses
import inspect
import json
import os
import textwrap
from collections.abc import Mapping, Sequence
from enum import Enum
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from gtpipe.perception.dataset import Dataset
from gtpipe.pipelines.steps.declaration import Step, public_classes

PAGE = Path(__file__).resolve().parents[1] / "gtpipe" / "steps.pyi"
HEAD = """\
# Written by docs/step_types_page.py: change a step's declaration, then run `make docs`.
# fmt: off
# ruff: noqa

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, Literal

from gtpipe.perception.dataset import Dataset
from gtpipe.pipelines.steps.declaration import BuiltInStep
from gtpipe.pipelines.steps.declaration import Step as Step

class _Step(BuiltInStep):
    def apply(self, flow: Any) -> None: ...
"""


def _written(annotation: Any) -> str:
    """The type of what a user may give for a setting."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _written(parts[0])
    if origin in (Union, UnionType):
        return " | ".join(dict.fromkeys(map(_written, parts)))
    if origin is Literal:
        return f"Literal{json.dumps(parts)}"
    if origin in (Mapping, Sequence, os.PathLike):
        return f"{origin.__name__}[{', '.join(map(_written, parts))}]"
    if isinstance(annotation, type) and issubclass(annotation, Enum):
        return f"Literal{json.dumps([member.name.lower() for member in annotation])}"
    if annotation in (bool, int, float, str, Any, Step, Dataset):
        return str(annotation.__name__)
    return {NoneType: "None", Path: "str | PathLike[str]"}[annotation]


def _docstring(text: str) -> str:
    return textwrap.indent('"""' + text.replace("\\", "\\\\").replace('"', "'") + '"""', "    ")


def _class(name: str, step: Any) -> str:
    lines = [f"class {name}(_Step):", _docstring((inspect.getdoc(step) or "").partition("\n\n")[0])]
    for field in dataclasses.fields(step):
        default = "" if field.default is dataclasses.MISSING else " = ..."
        lines += [f"    {field.name}: {_written(field.type)}{default}", _docstring(field.metadata["help"])]
    return "\n".join(lines) + "\n"


def page() -> str:
    return "\n".join([HEAD, *(_class(name, step) for name, step in sorted(public_classes().items()))])


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8", newline="\n")
