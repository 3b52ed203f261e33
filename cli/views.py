"""Printing the results of commands."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import filesize
from rich.table import Table
from rich.text import Text

from gtpipe.cli.flags import with_flags
from gtpipe.cli.terminal import err, notice, out
from gtpipe.errors import first_few

if TYPE_CHECKING:
    from gtpipe.pipelines.inspect.validation import Validation
    from gtpipe.pipelines.plan.describe import StepHelp
    from gtpipe.pipelines.writing.writer import Result

_MOST_LISTED = 10
_MOST_FINDINGS = {"error": 200, "note": _MOST_LISTED}
_LINK_WORDS = {
    "camera": "seen by",
    "mask": "painted by",
    "derived_from": "made from",
    "superseded_by": "out of date since a change of",
}
_TABLE_WORDS = {
    "seen": "only the classes that some capture shows are known",
    "pinned": "its classes are pinned",
    "exact": "its class numbers are pinned",
}


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 error" or "2 errors"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _some(names: Iterable[str], most: int = _MOST_LISTED) -> str:
    return first_few(names, most)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table without rules."""
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*row)
    out.print(table)


def _skipped(skipped: Sequence[Sequence[str]]) -> None:
    for what, reason in skipped[:_MOST_LISTED]:
        notice("skipped", "yellow", f"{what}: {reason}")
    if len(skipped) > _MOST_LISTED:
        err.print(f"... and {len(skipped) - _MOST_LISTED:,} more, which `gtpipe info --json` or export.json lists.")


def print_notes(notes: Iterable[str]) -> None:
    """Print notes on stderr."""
    for note in notes:
        notice("note", "cyan", note)


def _split_sizes(splits: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in splits.items())


def summary(result: "Result") -> None:
    """Print what `convert` or `process` did."""
    print_notes(result.notes)
    _skipped(result.skipped)
    if result.splits:
        out.print(f"Splits: {_split_sizes(result.splits)}.", soft_wrap=True)
    if result.resumed:
        err.print(f"Resumed: {counted(result.resumed, 'capture')} had been written before.")
    out.print(
        f"Read {counted(result.read, 'capture')}, wrote {result.written:,} to {result.destination} "
        f"({filesize.decimal(result.bytes_written)}), skipped {len(result.skipped):,}. "
        f"Backend: {result.backend}, {result.seconds:.1f} s.",
        soft_wrap=True,
    )


def written(path: Path | str) -> None:
    """Print the path and the size of a file that a command wrote."""
    size = f" ({filesize.decimal(path.stat().st_size)})" if isinstance(path, Path) else ""
    out.print(f"Wrote {path}{size}.", soft_wrap=True)


def dry_run(result: "Result") -> None:
    """Print the plan of a dry run."""
    print_notes(result.notes)
    out.print(with_flags(str(result.plan)), soft_wrap=True)
    out.print(f"Dry run: nothing was written. Backend: {result.backend}.", soft_wrap=True)


def info(facts: Mapping[str, Any]) -> None:
    """Print what `gtpipe.info` found."""
    stored = [facts["layout"], filesize.decimal(facts["bytes"])] if "layout" in facts else []
    out.print(f"{facts['path']}: {', '.join([facts['format'], *stored])}", soft_wrap=True)
    out.print(f"{counted(facts['captures'], 'capture')} in {counted(facts['sequences'], 'sequence')}")
    out.print(f"runs: {_some(facts['runs'])}\nsensors: {_some(facts['sensors'])}")
    out.print(f"splits: {_split_sizes(facts['splits'])}\n" if facts["splits"] else "")
    rows = [
        (
            name,
            column["kind"],
            column["holds"] if column["element_type"] else "",
            filesize.decimal(column["bytes"]) if column["bytes"] else "",
            _some(column["labels"].values(), 3),
        )
        for name, column in facts["columns"].items()
    ]
    print_table(["column", "kind", "tensor", "size" if stored else "", "labels"], rows)
    for name, column in facts["columns"].items():
        if remarks := list(_remarks(column)):
            out.print(f"{name}: {'; '.join(remarks)}.", soft_wrap=True)
    for name, each in facts.get("channels", {}).items():
        out.print(f"\nThe channels of {name}:\nmean = {each['mean']}\nstd = {each['std']}", soft_wrap=True)
    print_notes(facts["notes"])
    for warning in facts["warnings"]:
        notice("warning", "yellow", warning)
    _skipped([(each["what"], each["reason"]) for each in facts["skipped"]])


def _remarks(column: Mapping[str, Any]) -> Iterator[str]:
    """Yield what sets a column apart from those of an ordinary run."""
    yield from (f"{words} '{column[link]}'" for link, words in _LINK_WORDS.items() if column[link])
    if column["label_table"] in _TABLE_WORDS:
        yield _TABLE_WORDS[column["label_table"]]


def validation(found: "Validation") -> None:
    """Print the findings of `gtpipe.validate`, grouped by capture."""
    shown: Counter[tuple[str, str]] = Counter()
    heading = None
    for finding in found.findings:
        shown[finding.severity, finding.check] += 1
        if shown[finding.severity, finding.check] > _MOST_FINDINGS[finding.severity]:
            continue
        if finding.capture and finding.capture != heading:
            out.print(f"{finding.capture} (row {finding.row})", style="bold", soft_wrap=True)
        heading = finding.capture
        place = [finding.column, None if finding.instance_id is None else f"object {finding.instance_id}"]
        about = f"{finding.check} ({', '.join(filter(None, place))})" if any(place) else finding.check
        word = (f"{finding.severity}: ", "red" if finding.severity == "error" else "cyan")
        message = f"{about}: {with_flags(finding.message)}"
        out.print(Text.assemble("  " if heading else "", word, message), soft_wrap=True)
    for (severity, check), count in shown.items():
        if count > _MOST_FINDINGS[severity]:
            out.print(f"... and {count - _MOST_FINDINGS[severity]:,} more of {severity}: {check}, which --json lists.")
    _coverage(found)
    counts = counted(found.errors, "error"), counted(found.notes, "note")
    out.print(f"Checked {counted(found.captures, 'capture')}: {', '.join(counts)}.")


def _coverage(found: "Validation") -> None:
    """Print the checks that could not be made everywhere, so that nobody takes them as passed."""
    for each in found.coverage:
        if 0 < each.captures < found.captures:
            made = f"{each.check}, on {each.captures:,} of {found.captures:,} captures"
            out.print(f"Partly checked: {made}. It needs {each.needs}.", soft_wrap=True)
    if unmade := [each.check for each in found.coverage if found.captures and not each.captures]:
        out.print(f"Not checked: {', '.join(unmade)}. --json says what each needs.", soft_wrap=True)


def step_list(steps: Iterable["StepHelp"], ops: Iterable[str]) -> None:
    """Print the built-in steps and the ops."""
    print_table(["step", "what it does"], [(step.name, step.summary) for step in steps])
    out.print(f'\nEvery op is a step too, as in use = "ops.relu":\n{", ".join(ops)}')
    out.print("\n`gtpipe steps NAME` shows a step's settings.")


def step(help: "StepHelp") -> None:
    """Print one step's description and settings."""
    out.print(f"{help.name}: {help.text}\n")
    print_table(["setting", "takes", "default", "meaning"], help.settings)
