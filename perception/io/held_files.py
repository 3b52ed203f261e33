"""Renaming and deleting files that another program may have open for a moment.

Windows refuses both while a file, or any file in a folder, is open. Virus scanners and search indexers open each new
file, so a refusal there usually passes.
"""

import contextlib
import shutil
import time
from collections.abc import Callable
from pathlib import Path

# Windows's codes for "access denied", "sharing violation", "lock violation", and "directory not empty", which it gives
# while a deleted file in the folder is still open.
_HELD = 5, 32, 33, 145
_SECONDS_BETWEEN_TRIES = 0.05
_SECONDS_FOR_A_RENAME = 20
# A file that stays is only a leftover, and a reader that has mapped it may never let go.
_SECONDS_FOR_DELETING = 2


def may_be_held(error: OSError) -> bool:
    """Whether the error is one that Windows gives for a file that is open elsewhere."""
    return getattr(error, "winerror", None) in _HELD


class Retries:
    """Repeats calls that are refused for an open file. All its calls together wait for at most `seconds`."""

    def __init__(self, seconds: float = _SECONDS_FOR_DELETING) -> None:
        self._seconds_left = seconds

    def call(self, function: Callable[..., object], *arguments: object, **options: object) -> None:
        """Call the function until it succeeds, fails for another reason, or the time is spent."""
        while True:
            try:
                function(*arguments, **options)
                return
            except OSError as error:
                if not may_be_held(error) or self._seconds_left <= 0:
                    raise
            time.sleep(_SECONDS_BETWEEN_TRIES)
            self._seconds_left -= _SECONDS_BETWEEN_TRIES


def rename(old: Path, new: Path) -> None:
    """Give a file or a folder a name that is free."""
    Retries(_SECONDS_FOR_A_RENAME).call(old.rename, new)


def replace(old: Path, new: Path) -> None:
    """Put a file in the place of another."""
    Retries(_SECONDS_FOR_A_RENAME).call(old.replace, new)


def delete_folder(folder: Path) -> None:
    """Delete as much of a folder as can be deleted."""
    with contextlib.suppress(OSError):
        Retries().call(shutil.rmtree, folder)
    shutil.rmtree(folder, ignore_errors=True)  # the first call stops at a file that it cannot delete
