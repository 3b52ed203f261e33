"""Describing columns, plans and steps to users: for `--dry-run`, `gtpipe steps` and the manual."""

import dataclasses
import inspect
import json
import re
from collections.abc import Iterable
from typing import NamedTuple

from gtpipe._arguments import describe
from gtpipe.perception.model.schema import KEYS, Column
from gtpipe.pipelines.plan.plan import Plan
from gtpipe.pipelines.steps import step_name
from gtpipe.pipelines.steps.custom.tensor_step import COMMON_SETTINGS
from gtpipe.pipelines.steps.declaration import STEPS, plain
from gtpipe.pipelines.trace.entries import symbolic_shape
from gtpipe.sentis.ops import OPS

_LISTED_LAST = "leave", "probability", "same_for"
"""Settings that many steps share."""


def contents(column: Column, batch: bool = False) -> str:
    """Describe what a column holds, such as `Byte (H, W, 3)`; with `batch`, `Byte (N, H, W, 3)`."""
    if not column.is_tensor:
        return column.kind.name
    lengths = [str(length) for length in symbolic_shape(column)]
    return f"{column.element_type} ({', '.join(['N', *lengths] if batch else lengths)})"


def plan_text(plan: Plan) -> str:
    """List what a plan reads, what each step makes, and what is written."""
    hidden = plan.reads.provisional | plan.schema.provisional

    def section(title: str, columns: Iterable[tuple[Column | None, Column]]) -> list[str]:
        lines = [title]
        for old, new in columns:
            if new.name not in KEYS and new.name not in hidden:
                before = f"{contents(old, batch=True)} -> " if old and old.is_tensor else ""
                lines.append(f"  {new.name:<12} {before}{contents(new, batch=True)}")
        return lines

    lines = section("read", ((None, column) for column in plan.reads.values()))
    for number, change in enumerate(plan.changes, start=1):
        lines += section(f"step {number}: {change.step.name}", change.columns)
    return "\n".join(lines + section("write", ((None, column) for column in plan.schema.values())))


class SettingHelp(NamedTuple):
    """One setting of a step, as a row of its help."""

    name: str
    takes: str
    default: str
    help: str


class StepHelp(NamedTuple):
    """A step's documentation."""

    name: str
    text: str
    settings: list[SettingHelp]

    @property
    def summary(self) -> str:
        return " ".join(self.text.partition("\n\n")[0].split())


def step_names() -> list[str]:
    return list(STEPS)


def op_names() -> list[str]:
    return sorted(OPS)


def step_help(typed: str) -> StepHelp:
    """The documentation of the built-in step or op that a typed name means."""
    name = step_name(typed)
    if name in STEPS:
        fields = sorted(dataclasses.fields(STEPS[name]), key=lambda field: field.name in _LISTED_LAST)
        settings = [_setting_help(each.name, each.type, each.default, each.metadata["help"]) for each in fields]
        return StepHelp(name, _paragraphs(STEPS[name]), settings)
    op = OPS[name.removeprefix("ops.")]
    settings = [SettingHelp(setting, takes, "", help) for setting, (takes, help) in COMMON_SETTINGS.items()]
    for setting, each in op.signature.parameters.items():
        help = "A column's name or a constant." if setting in op.tensor_parameters else ""
        settings.append(_setting_help(setting, each.annotation, each.default, help))
    return StepHelp(name, _paragraphs(op.rule), settings)


def _paragraphs(documented: object) -> str:
    """A docstring with a line for each paragraph, and for each item of a list."""
    return re.sub(r"(?<!\n)\n(?!\n|- ) *", " ", inspect.getdoc(documented) or "")


def _setting_help(name: str, annotation: object, default: object, help: str) -> SettingHelp:
    if default is dataclasses.MISSING or default is inspect.Parameter.empty:
        return SettingHelp(name, describe(annotation), "required", help)
    return SettingHelp(name, describe(annotation), "" if default in (None, ()) else json.dumps(plain(default)), help)
