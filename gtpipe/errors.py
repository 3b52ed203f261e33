"""The errors and warnings that gtpipe raises. A message gives the place, the cause and the remedy.

It names an option as a keyword in backticks, such as `overwrite=True`, which the command line prints as its flag.
"""

import difflib
from collections.abc import Iterable


class GtpipeError(Exception):
    """The base of every gtpipe error."""


class GtpipeWarning(UserWarning):
    """A flaw in the data that gtpipe worked around. With `strict=True` it is a `DataError` instead."""


class DataError(GtpipeError, ValueError):
    """A file or a value in the data is damaged, or is not what it claims to be."""


class StorageError(GtpipeError, OSError):
    """A disk or a bucket refused a read or a write."""


class BackendError(GtpipeError, RuntimeError):
    """The chosen backend cannot run here, or has no memory left."""


class ClusterError(GtpipeError, RuntimeError):
    """The Ray cluster cannot be joined, or its workers cannot do the work."""


class WorkerError(GtpipeError, RuntimeError):
    """A worker process was killed or crashed. The same call resumes."""


class UsageError(GtpipeError):
    """The base of the errors for which the call is at fault, not the data. The command line exits with status 2."""


class ArgumentError(UsageError, ValueError):
    """An argument has a wrong value."""


class ArgumentTypeError(UsageError, TypeError):
    """An argument has a wrong type."""


class OutOfRangeError(ArgumentError, IndexError):
    """An index or an axis lies outside its range."""


class PipelineError(UsageError, ValueError):
    """A pipeline cannot be read, or does not fit the source."""


class MissingPathError(UsageError, FileNotFoundError):
    """A path that the caller named does not exist."""


class DestinationExistsError(UsageError, FileExistsError):
    """The destination holds files that the call may not replace."""


class UnknownColumnError(UsageError, KeyError):
    """No column has the given name."""

    # KeyError would print the message as a quoted literal.
    __str__ = Exception.__str__


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the known name nearest to a mistyped one, or else lists them all."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    if near := difflib.get_close_matches(name.casefold(), by_folded, n=1):
        return f"Did you mean '{by_folded[near[0]]}'?"
    return f"Choose from: {', '.join(by_folded.values())}." if by_folded else "There are none."


def first_few(names: Iterable[str], most: int) -> str:
    """Join the first few names, and say how many more there are."""
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most:,} more" if len(listed) > most else "")
