"""A job's temporary folder."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

_PREFIX = "gtpipe-job-"


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path | None]:
    """Give a folder that only this user can open, or None if the system has no room for one."""
    with contextlib.ExitStack() as stack:
        try:
            _remove_those_of_killed_jobs()
            made = tempfile.TemporaryDirectory(prefix=f"{_PREFIX}{os.getpid()}-", ignore_cleanup_errors=True)
            folder = Path(stack.enter_context(made))
        except OSError:
            folder = None
        yield folder


def _remove_those_of_killed_jobs() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*-*"):
        process = folder.name.removeprefix(_PREFIX).partition("-")[0]
        if process.isdecimal() and not psutil.pid_exists(int(process)):
            shutil.rmtree(folder, ignore_errors=True)
