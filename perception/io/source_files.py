"""Reading a source's files, with errors that name the file, the cause and the remedy."""

import codecs
import errno
import json
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from functools import partial
from typing import Any

import msgspec
import xxhash

from gtpipe.errors import DataError, StorageError
from gtpipe.perception.io.limits import MAX_JSON_BYTES, MAX_JSON_DEPTH
from gtpipe.perception.io.locations import size_of, versions
from gtpipe.perception.io.storage import os_errors_as, unreadable
from gtpipe.perception.model.location import Location

_TOO_DEEP = f"its JSON is nested deeper than the limit of {MAX_JSON_DEPTH} levels"


class Fault(Enum):
    """The kinds of damage that callers treat differently."""

    UNREADABLE = auto()
    CUT_OFF = auto()
    WRONG_SIZE = auto()


class Damage(Exception):
    """What is wrong with a file, said by code that does not know the file's name. See `reading`."""

    def __init__(self, cause: str, fault: Fault = Fault.UNREADABLE) -> None:
        super().__init__(cause)
        self.fault = fault


class DamagedFileError(DataError):
    """A `Damage`, with the file's name and the remedy."""

    def __init__(self, path: Location, cause: str, fault: Fault = Fault.UNREADABLE) -> None:
        super().__init__(path, cause, fault)
        self.path, self.cause, self.fault = path, cause, fault

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}. Repair the file, or leave it out with `on_error='skip'`."


storage_errors = partial(os_errors_as, unreadable)
"""Turns the system's refusals inside a block into a StorageError that names the given path."""


def is_system_failure(error: BaseException) -> bool:
    """Whether what a parser raised is the fault of memory, a disk or a bucket, and so says nothing about the file."""
    # Libraries raise an OSError with no number for bad content, and a damaged offset makes `seek` raise EINVAL.
    is_from_the_disk = isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)
    return is_from_the_disk or isinstance(error, MemoryError | StorageError)


@contextmanager
def reading(path: Location) -> Iterator[None]:
    """Blame `path` for any `Damage` found inside the block."""
    try:
        with storage_errors(path):
            yield
    except Damage as damage:
        raise DamagedFileError(path, str(damage), damage.fault) from None


def read_bytes(path: Location, limit: int) -> bytes:
    """Read a whole file. Raises Damage if it is empty, or has more than `limit` bytes."""
    size = size_of(path)
    if size > limit:
        raise Damage(f"the file has {size:,} bytes, more than the limit of {limit:,}")
    if size == 0:
        raise Damage("the file is empty", Fault.CUT_OFF)
    return path.read_bytes()


def parse_json(content: bytes, parse_constant: Callable[[str], Any] | None = None) -> Any:
    """Do what `json.loads` does, in a third of the time where the JSON is strict."""
    # msgspec refuses NaN and UTF-16, which Python reads, and does not give the line of a fault.
    with suppress(msgspec.DecodeError, ValueError, RecursionError):
        return msgspec.json.decode(content.removeprefix(codecs.BOM_UTF8))
    return json.loads(content, parse_constant=parse_constant)


def read_json(path: Location) -> Any:
    """Parse a JSON file. A bare NaN or Infinity becomes the string that Unity writes for it."""
    try:
        return parse_json(read_bytes(path, MAX_JSON_BYTES), parse_constant=str)
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        # A power cut leaves zeros where the rest should be. A word or a number can be cut anywhere.
        is_at_end = cause == "Unterminated string" or re.fullmatch(r"[\w.+\-\\]*[\s\0]*", error.doc[error.pos :])
        raise Damage(
            f"the JSON is cut off or invalid at line {error.lineno}, column {error.colno} ({cause})",
            Fault.CUT_OFF if is_at_end else Fault.UNREADABLE,
        ) from None
    except UnicodeDecodeError as error:
        fault = Fault.CUT_OFF if error.end == len(error.object) else Fault.UNREADABLE
        raise Damage(f"byte {error.start} is not {error.encoding.upper()} text", fault) from None
    except ValueError:
        raise Damage("the JSON holds a number with thousands of digits") from None
    except RecursionError:
        raise Damage(_TOO_DEEP) from None


def check_depth(value: Any) -> None:
    """Refuse a JSON value too deep to be written, pickled and parsed again from any call stack."""
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return
    raise Damage(_TOO_DEEP)


def fingerprint_of(paths: Iterable[Location]) -> str:
    """Hash the names, sizes and modification times of these files, and of the files in these folders."""
    digest = xxhash.xxh3_128()
    for path in paths:
        with storage_errors(path):
            found = [version for version in versions(path) if not is_litter(version[0])]
        digest.update(ascii((str(path), found)).encode())
    return digest.hexdigest()


def is_litter(name: str) -> bool:
    """Whether a file manager or an archiver, not the dataset's author, left this file or folder."""
    return name.startswith(".") or name.casefold() in ("__macosx", "thumbs.db", "desktop.ini")


def printable(text: str) -> str:
    """Replace what is not Unicode. A file name need not be, but a key and a message must."""
    return text.encode(errors="replace").decode()


def path_inside(folder: str, filename: str) -> str:
    """Resolve a filename that a record in `folder` gives to a path from the source's root.

    Only the name is judged. Links that the owner put in the folder are followed, as data version control
    tools expect.
    """
    name = filename.replace("\\", "/")
    path = posixpath.normpath(f"{folder}/{name}")
    if name.startswith("/") or name[1:2] == ":" or path[1:2] == ":" or path.partition("/")[0] == "..":
        raise Damage(f"the filename {filename!r} leads outside the dataset's folder")
    return path
