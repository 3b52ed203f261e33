"""How results are printed."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import filesize
from rich.table import Table
from rich.text import Text

from gtpipe.cli.terminal import err, notice, out

if TYPE_CHECKING:
    from gtpipe.pipelines.describe import StepHelp
    from gtpipe.pipelines.result import Result
    from gtpipe.pipelines.validation import Validation

_MOST_LISTED = 10
_MOST_FINDINGS = {"error": 200, "note": _MOST_LISTED}


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _some(names: Iterable[str], most: int = _MOST_LISTED) -> str:
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most:,} more" if len(listed) > most else "")


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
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


def _notes(notes: Iterable[str]) -> None:
    for note in notes:
        notice("note", "cyan", note)


def summary(result: "Result") -> None:
    _notes(result.notes)
    _skipped(result.skipped)
    if result.splits:
        out.print(f"Splits: {', '.join(f'{name} {count:,}' for name, count in result.splits.items())}.", soft_wrap=True)
    if result.resumed:
        err.print(f"Resumed: {_counted(result.resumed, 'capture')} had been written before.")
    out.print(
        f"Read {_counted(result.read, 'capture')}, wrote {result.written:,} to {result.destination} "
        f"({filesize.decimal(result.bytes_written)}), skipped {len(result.skipped):,}. "
        f"Backend: {result.backend}, {result.seconds:.1f} s.",
        soft_wrap=True,
    )


def written(path: Path | str) -> None:
    size = f" ({filesize.decimal(path.stat().st_size)})" if isinstance(path, Path) else ""
    out.print(f"Wrote {path}{size}.", soft_wrap=True)


def dry_run(result: "Result") -> None:
    _notes(result.notes)
    out.print(f"{result.plan}\nDry run: nothing was written. Backend: {result.backend}.", soft_wrap=True)


def info(facts: Mapping[str, Any]) -> None:
    stored = [facts["layout"], filesize.decimal(facts["bytes"])] if "layout" in facts else []
    out.print(f"{facts['path']}: {', '.join([facts['format'], *stored])}", soft_wrap=True)
    out.print(f"{_counted(facts['captures'], 'capture')} in {_counted(facts['sequences'], 'sequence')}")
    out.print(f"runs: {_some(facts['runs'])}\nsensors: {_some(facts['sensors'])}\n")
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
    _table(["column", "kind", "tensor", "size" if stored else "", "labels"], rows)
    _notes(facts["notes"])
    for warning in facts["warnings"]:
        notice("warning", "yellow", warning)
    _skipped([(each["what"], each["reason"]) for each in facts["skipped"]])


def validation(found: "Validation") -> None:
    shown: Counter[tuple[str, str]] = Counter()
    heading = None
    for finding in found.findings:
        shown[sort := (finding.severity, finding.check)] += 1
        if shown[sort] > _MOST_FINDINGS[finding.severity]:
            continue
        if finding.capture != heading and (heading := finding.capture):
            out.print(f"{heading} (row {finding.row})", style="bold", soft_wrap=True)
        place = [finding.column, None if finding.instance_id is None else f"object {finding.instance_id}"]
        about = f"{finding.check} ({', '.join(filter(None, place))})" if any(place) else finding.check
        word = (f"{finding.severity}: ", "red" if finding.severity == "error" else "cyan")
        out.print(Text.assemble("  " * bool(heading), word, f"{about}: {finding.message}"), soft_wrap=True)
    for (severity, check), count in shown.items():
        if count > _MOST_FINDINGS[severity]:
            out.print(f"... and {count - _MOST_FINDINGS[severity]:,} more of {severity}: {check}, which --json lists.")
    counts = _counted(found.errors, "error"), _counted(found.notes, "note")
    out.print(f"Checked {_counted(found.captures, 'capture')}: {', '.join(counts)}.")


def step_list(steps: Iterable["StepHelp"], ops: Iterable[str]) -> None:
    _table(["step", "what it does"], [(step.name, step.summary) for step in steps])
    out.print(f'\nEvery op is a step too, as in use = "ops.relu":\n{", ".join(ops)}')
    out.print("\n`gtpipe steps NAME` shows a step's keys.")


def step(help: "StepHelp") -> None:
    out.print(f"{help.name}: {help.text}\n")
    _table(["key", "takes", "default", "meaning"], help.keys)
