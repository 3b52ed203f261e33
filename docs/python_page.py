"""Writes the Python reference from the docstrings of the public names."""

import ast
import functools
import inspect
import itertools
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gtpipe
import gtpipe.perception
import gtpipe.torch
from gtpipe.pipelines.inspect.evaluation.causes import Cause
from gtpipe.pipelines.inspect.evaluation.result import Evaluation
from gtpipe.pipelines.inspect.validation import Coverage, Finding, Validation
from gtpipe.pipelines.loader.batch import Batch, BatchRecords, BatchTensor
from gtpipe.pipelines.loader.batches import Batches

PAGE = Path(__file__).parent / "reference" / "python.md"

INTRODUCTION = """\
# Python API

<!-- `make docs` writes this page from the docstrings. -->

Import these names from `gtpipe`, `gtpipe.torch` and `gtpipe.perception`. [`gtpipe.sentis`](sentis.md) has a page of its
own. The modules below these are internal, and may change.
"""

# Users get these from a function, and never import them.
RETURNED = [Batches, Batch, BatchTensor, BatchRecords, Validation, Finding, Coverage, Evaluation, Cause]
# The only classes that users make themselves.
CONSTRUCTED = {gtpipe.torch.Dataset, gtpipe.torch.Detection, gtpipe.perception.Tensor}
# Members that have no underscore only because gtpipe's other modules use them.
INTERNAL = {
    "Row": {"records", "select", "undecoded"},
    "Column": {"of_kind", "provisional"},
    "Schema": {"confirmed", "of_kind", "one", "provisional", "records_schema"},
}

Rows = list[tuple[str, str]]
Documented = dict[tuple[str, str], str]
"""For each row of parameters on the page so far, the function that has it."""


def _table(header: str, rows: Rows) -> str:
    cells = ((name, " ".join(text.split()).replace("|", r"\|")) for name, text in rows)
    return "\n".join([f"| {header} |", "|---|---|", *(f"| {name} | {text} |" for name, text in cells)])


def _entries(body: str) -> Rows:
    """The names and texts of a Google-style list, such as `Args:`."""
    entries = (entry.partition(":") for entry in re.split(r"\n(?=\S)", textwrap.dedent(body)))
    return [
        (", ".join(f"`{name}`" for name in names.split(", ")), " ".join(text.split())) for names, _, text in entries
    ]


def _without_repeats(rows: Rows, owner: str, documented: Documented) -> Rows:
    """Replace the parameters that an earlier function describes in the same words by a reference to it."""
    own, shared = [], defaultdict(list)
    for row in rows:
        if documented.setdefault(row, owner) == owner:
            own.append(row)
        else:
            shared[documented[row]].append(row[0])
    return own + [(", ".join(names), f"As for `{first}`.") for first, names in shared.items()]


def _paragraphs(docstring: str | None, owner: str, documented: Documented) -> Iterator[str]:
    """A docstring as Markdown."""
    for text in inspect.cleandoc(docstring or "").split("\n\n"):
        title, _, body = text.partition(":\n")
        match title:
            case "Args":
                yield _table("Parameter | Meaning", _without_repeats(_entries(body), owner, documented))
            case "Attributes":
                yield _table("Attribute | Meaning", _entries(body))
            case "Raises":
                yield _table("Raises | When", _entries(body))
            case "Returns":
                yield "**Returns:** " + textwrap.dedent(body)
            case _:
                yield text


def _call(name: str, function: Any) -> str:
    """How to call it. Annotations are left out, since they name internal types."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    return f"`{name}{inspect.Signature([each.replace(annotation=each.empty) for each in parameters])}`"


def _fields(cls: type) -> Iterator[tuple[str, str]]:
    """The name of each attribute that the class declares, and the docstring below it."""
    (definition,) = ast.parse(inspect.getsource(cls)).body
    for statement, following in itertools.pairwise([*definition.body, None]):
        match statement, following:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(docstring))):
                yield name, docstring
            case ast.AnnAssign(target=ast.Name(id=name)), _:
                yield name, ""


def _members(cls: type, documented: Documented) -> list[str]:
    """A table of the class's attributes and simple methods, and then the methods that need more room."""

    def is_public(name: str) -> bool:
        return not name.startswith("_") and name not in INTERNAL.get(cls.__name__, ())

    fields = () if "Attributes:" in (cls.__doc__ or "") else _fields(cls)
    rows = [(f"`{name}`", docstring) for name, docstring in fields if is_public(name)]
    longer = []
    for name in filter(is_public, vars(cls)):
        member = getattr(cls, name)
        if isinstance(member, property | functools.cached_property):
            rows.append((f"`{name}`", member.__doc__ or ""))
        elif inspect.isroutine(member):
            docstring = inspect.getdoc(member) or ""
            if "\n\n" in docstring:
                title = f"{cls.__name__}.{name}"
                longer += [f"#### {title}", _call(name, member), *_paragraphs(docstring, title, documented)]
            else:
                rows.append((_call(name, member), docstring))
    parts = []
    if described := [row for row in rows if row[1]]:
        parts.append(_table("Member | Meaning", described))
    if plain := [name for name, docstring in rows if not docstring]:
        parts.append(f"{'Other members' if described else 'Members'}: {', '.join(plain)}.")
    return parts + longer


def _heading(name: str, value: Any) -> str:
    """The word "class" keeps the anchors of `Batches` and `batches` apart."""
    return f"class {name}" if inspect.isclass(value) else name


def _link(name: str, value: Any) -> str:
    anchor = _heading(name, value).replace(".", "").replace(" ", "-").lower()
    return f"[{name.split('.')[-1]}](#{anchor})"


def _entry(name: str, value: Any, documented: Documented) -> Iterator[str]:
    yield f"### {_heading(name, value)}"
    if value in CONSTRUCTED or not inspect.isclass(value):
        yield _call(name, value)
    yield from _paragraphs(value.__doc__, name, documented)
    if inspect.isclass(value):
        yield from _members(value, documented)


def _error(error: type) -> tuple[str, str]:
    bases = " and ".join(f"`{base.__name__}`" for base in error.__bases__)
    return f"`{error.__name__}`", f"{error.__doc__} Derives from {bases}."


def _public(module: Any) -> dict[str, Any]:
    return {name: getattr(module, name) for name in module.__all__ if not name.startswith("_")}


def page() -> str:
    top = _public(gtpipe)
    classes = {name: value for name, value in top.items() if inspect.isclass(value)}
    errors = [value for value in classes.values() if issubclass(value, Exception)]
    sections = {
        "Functions": {f"gtpipe.{name}": value for name, value in top.items() if name not in classes},
        "What they return": {cls.__name__: cls for cls in [*classes.values(), *RETURNED] if cls not in errors},
        "PyTorch": {f"gtpipe.torch.{name}": value for name, value in _public(gtpipe.torch).items()},
        "Schemas and tensors": {
            f"gtpipe.perception.{name}": value for name, value in _public(gtpipe.perception).items() if name not in top
        },
    }
    index = [(section, ", ".join(itertools.starmap(_link, entries.items()))) for section, entries in sections.items()]
    parts = [INTRODUCTION.rstrip(), _table("Section | Names", [*index, ("Errors", "[All errors](#errors)")])]
    documented: Documented = {}
    for section, entries in sections.items():
        parts.append(f"## {section}")
        for name, value in entries.items():
            parts += _entry(name, value, documented)
    parts += ["## Errors", "Import them from `gtpipe`.", _table("Error | Meaning", list(map(_error, errors)))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8", newline="\n")
