"""Writes reference/ops.md from the ops' declarations."""

import inspect
import itertools
import textwrap
from enum import Enum
from pathlib import Path
from types import NoneType
from typing import get_args

from gtpipe._arguments import describe
from gtpipe.sentis.ops import OPS
from gtpipe.sentis.ops.declaration import Op

PAGE = Path(__file__).parent / "reference" / "ops.md"

INTRODUCTION = """\
# Ops

<!-- `make docs` writes this page from the declarations in sentis/ops. -->

Each op is a method of every `Ops`, and the pipeline step `ops.<name>`. [Sentis](sentis.md) has the rules that all
share. A paragraph that starts with "Unlike Unity" gives a difference from Sentis 1.2. An extension is an op that
Sentis 1.2's `Ops` lacks.
"""

FAMILIES = {
    "elementwise": "Elementwise",
    "activations": "Activations",
    "reductions": "Reductions",
    "normalization": "Normalisation",
    "products": "Products and convolutions",
    "pooling": "Pooling",
    "resize": "Resampling",
    "sampling": "Resampling",
    "movement": "Shape and layout",
    "indexing": "Gathering and scattering",
    "scatter": "Gathering and scattering",
    "selection": "Selection and statistics",
    "creation": "Creation",
    "random": "Random",
}


def _parameter(parameter: inspect.Parameter) -> str:
    default = parameter.default.name.lower() if isinstance(parameter.default, Enum) else parameter.default
    return parameter.name if default is parameter.empty else f"{parameter.name}={default!r}"


def _takes(parameter: inspect.Parameter) -> str:
    words = describe(parameter.annotation)
    return f"{words}, or None" if NoneType in get_args(parameter.annotation) else words


def _entry(op: Op) -> str:
    parameters = op.signature.parameters.values()
    notes = ["extension"] if op.extension else []
    if op.onnx:
        notes.append(f"ONNX `{op.onnx}`")
    paragraphs = [textwrap.fill(text, 120) for text in (inspect.getdoc(op.rule) or "").split("\n\n")]
    types = (
        f"- {', '.join(f'`{parameter.name}`' for parameter in alike)}: {takes}"
        for takes, alike in itertools.groupby(parameters, _takes)
    )
    signature = f"`{op.name}({', '.join(map(_parameter, parameters))})`"
    if notes:
        signature += f" ({', '.join(notes)})"
    return "\n\n".join(
        [f"### {op.name}", signature, *(text.replace("*", r"\*") for text in paragraphs), "\n".join(types)]
    )


def page() -> str:
    """Return the page's Markdown."""
    families: dict[str, list[Op]] = {title: [] for title in FAMILIES.values()}
    for name in sorted(OPS):
        families[FAMILIES[OPS[name].family]].append(OPS[name])
    lines = [INTRODUCTION, "| Family | Ops |", "|---|---|"]
    lines += [f"| {title} | {', '.join(f'[{op.name}](#{op.name})' for op in ops)} |" for title, ops in families.items()]
    for title, ops in families.items():
        lines += [f"\n## {title}", *(f"\n{_entry(op)}" for op in ops)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8", newline="\n")
