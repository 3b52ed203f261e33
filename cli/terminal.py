"""Printing errors, warnings and progress bars, which all go to stderr."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import typer
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    Task,
    TaskID,
    TextColumn,
    TimeRemainingColumn,
)
from rich.text import Text

from gtpipe import _jit
from gtpipe.cli.flags import with_flags
from gtpipe.errors import GtpipeError, GtpipeWarning, UsageError

# Without markup, so that names from the data stay text.
out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True, soft_wrap=True)


def notice(word: str, style: str, message: object) -> None:
    """Print a message after a coloured word, such as "error"."""
    err.print(Text.assemble((f"{word}: ", style), with_flags(str(message))))


class _CompilingColumn(ProgressColumn):
    """Says, at the end of an unfinished line, that kernels are being compiled."""

    def __init__(self) -> None:
        super().__init__()
        self._count, self._lock = 0, threading.Lock()

    def add(self, change: int) -> None:
        with self._lock:
            self._count += change

    def render(self, task: Task) -> Text:
        return Text("compiling kernels" if self._count > 0 and not task.finished else "", "yellow")


@contextmanager
def reporting() -> Iterator[Callable[[str, int, int], None]]:
    """Wrap a command's work: give a progress callback, print warnings, and turn errors into exit statuses."""
    compiling = _CompilingColumn()
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), compiling
    bars = Progress(*columns, console=err, transient=True, disable=not err.is_terminal, redirect_stdout=False)
    shown = nullcontext() if bars.disable else bars  # older versions of rich end even a disabled one with a newline
    tasks: dict[str, TaskID] = {}

    def progress(doing: str, done: int, total: int) -> None:
        if doing not in tasks:
            tasks[doing] = bars.add_task(doing)
        bars.update(tasks[doing], completed=done, total=total)

    try:
        with shown, _jit.watching(compiling.add), warnings.catch_warnings(action="always", category=GtpipeWarning):
            warnings.showwarning = lambda message, *_, **__: notice("warning", "yellow", message)
            yield progress
    except (GtpipeError, OSError) as error:
        notice("error", "bold red", error)
        raise typer.Exit(2 if isinstance(error, UsageError) else 1) from None
    except MemoryError:
        notice("error", "bold red", "There is not enough memory. Use smaller frames, or fewer --workers.")
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        notice("error", "bold red", "Interrupted.")
        raise typer.Exit(130) from None
