"""Paths on a disk or in a bucket: parsing a user's, and asking about a source's files.

Readers ask about each file, so a bucket answers from the listings that it remembers. A disk that cannot answer raises
StorageError, where the tests of `os.path` would say no.
"""

import os
import re
import stat
import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from gtpipe.errors import ArgumentError, ArgumentTypeError
from gtpipe.perception.io.buckets.bucket import STORES, Bucket
from gtpipe.perception.io.buckets.concurrency import ReadAhead, Span, concurrently
from gtpipe.perception.io.buckets.listing import Listings
from gtpipe.perception.io.buckets.path import FORBIDDEN_IN_NAMES, BucketPath
from gtpipe.perception.io.buckets.storage import BucketStorage
from gtpipe.perception.io.disk import DiskStorage, stat_of
from gtpipe.perception.io.storage import Storage, is_absence, unreadable
from gtpipe.perception.model.location import Location

PathLike = str | os.PathLike[str]
"""A path, or the URL of a place in a bucket, as users give it."""

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# A Path makes one slash of the two, and on Windows a backslash. One letter is a drive.
_URL = re.compile(r"\s*(?P<scheme>[a-z][a-z0-9+]+):(?P<slashes>[/\\]+)(?P<rest>.*)", re.IGNORECASE | re.DOTALL)
_SIGNED = re.compile(r"[?&](sig|signature|x-amz-[a-z-]+|x-goog-[a-z-]+)=", re.IGNORECASE)
# What Windows makes of a path that ends in a name such as con or nul.
_DEVICE_PATH = re.compile(r"\\\\\.\\[^\\]+")
_BUCKET_NAME = re.compile(r"[A-Za-z0-9$][A-Za-z0-9._-]*")


def as_location(path: object, name: str) -> Location:
    """Check what a user gave as the argument `name`, and turn it into a path."""
    return as_locations([path], name)[0]


def as_locations(paths: Iterable[object], name: str) -> list[Location]:
    """Do as `as_location` for each. Paths in one bucket share their connections and their listings."""
    buckets: dict[tuple[str, str], Listings] = {}
    return [_parsed(path, name, buckets) for path in paths]


def _parsed(path: object, name: str, buckets: dict[tuple[str, str], Listings]) -> Location:
    if not isinstance(path, str | os.PathLike | BucketPath):
        raise ArgumentTypeError(f"'{name}' must be a path, not {path!r:.80}.")
    text = str(path) if isinstance(path, BucketPath) else os.fsdecode(path)
    url = _URL.fullmatch(text)
    if url and (url["scheme"].lower() in STORES or url["slashes"].startswith("//")):
        scheme = url["scheme"].lower()
        bucket, _, key = url["rest"].replace(url["slashes"][0], "/").partition("/")
        _check_url(scheme, bucket, key, name)
        if (scheme, bucket) not in buckets:
            buckets[scheme, bucket] = Listings(Bucket(scheme, bucket))
        return BucketPath(buckets[scheme, bucket], key)
    if not text or "\0" in text:
        raise ArgumentError(f"'{name}' must be a path, not {text!r:.80}.")
    if sys.platform == "win32" and _DEVICE_PATH.fullmatch(os.path.abspath(text)):  # noqa: PTH100
        raise ArgumentError(f"'{name}' is {text}, which Windows takes for a device. Choose another name.")
    return Path(os.path.expanduser(text))  # noqa: PTH111 - Path.expanduser raises for an unknown "~name"


def _check_url(scheme: str, bucket: str, key: str, name: str) -> None:
    # No message repeats the URL, which may hold credentials.
    if scheme not in STORES:
        known = ", ".join(f"{each}://" for each in STORES)
        raise ArgumentError(f"'{name}' starts with {scheme}://, but must be a path, or start with one of {known}.")
    if "@" in bucket or ":" in bucket or _SIGNED.search(f"{bucket}/{key}"):
        raise ArgumentError(
            f"'{name}' must be {scheme}://BUCKET/FOLDER, with no credentials or server in it. Those come from the "
            f"environment: {STORES[scheme].credentials}, and {STORES[scheme].endpoints[0]}."
        )
    if not _BUCKET_NAME.fullmatch(bucket) or FORBIDDEN_IN_NAMES.search(key):
        raise ArgumentError(
            f"'{name}' must be {scheme}://BUCKET/FOLDER, with only letters, digits, '.', '-' and '_' in BUCKET, "
            "and no control character in FOLDER."
        )


def storage_at(root: Location, *, durable: bool = False) -> Storage:
    """Return the Storage of a folder. With `durable`, its new files survive a power cut."""
    if isinstance(root, BucketPath):
        return BucketStorage(root)
    return DiskStorage(Path(str(root)).absolute(), durable)


def local_path(path: Location) -> Path | None:
    """Return the path for a library that opens files itself, or None if it is in a bucket."""
    return path if isinstance(path, Path) else None


def for_users(path: Location) -> Path | str:
    """Return a Path, or the URL of a place in a bucket."""
    return local_path(path) or str(path)


def absolute(path: Location) -> Location:
    """Make the path absolute, without following links."""
    local = local_path(path)
    return Path(os.path.abspath(local)) if local else path  # noqa: PTH100


def real(path: Location) -> Location:
    """Make the path absolute, following links."""
    local = local_path(path)
    return Path(os.path.realpath(local)) if local else path


def lies_within(path: Location, folder: Location) -> bool:
    """Whether `path` is `folder` or is inside it, once links are followed."""
    inner, outer = (f"{real(each)}".replace(os.sep, "/").rstrip("/") + "/" for each in (path, folder))
    return os.path.normcase(inner).startswith(os.path.normcase(outer))


def is_file(path: Location) -> bool:
    """Whether a file is there."""
    if isinstance(path, BucketPath):
        return path.stat() is not None
    found = stat_of(str(path))
    return found is not None and stat.S_ISREG(found.st_mode)


def is_folder(path: Location) -> bool:
    """Whether a folder is there."""
    if isinstance(path, BucketPath):
        return path.is_dir()
    found = stat_of(str(path))
    return found is not None and stat.S_ISDIR(found.st_mode)


def is_occupied(path: Location) -> bool:
    """Whether something that is no folder has this name right now."""
    if isinstance(path, BucketPath):
        found = path.bucket.head(path.key)
        return found is not None and found.size > 0  # an empty object may stand for the folder
    return os.path.lexists(str(path)) and not is_folder(path)


def is_reachable(path: Location) -> bool:
    """Whether anything is there. A bucket is asked over a new connection, which gives up soon, for one page."""
    storage = storage_at(as_location(path, "path"))
    return is_file(storage.root) or (is_folder(path) if storage.is_local else any(storage.list()))


def may_enter(folder: Location) -> bool:
    """Whether this user may list the folder, which is not so for one such as lost+found."""
    local = local_path(folder)
    if local is None or os.access(local, os.R_OK | os.X_OK):
        return True
    try:
        os.scandir(local).close()  # `access` gives no reason, and a failing disk is not a closed folder
    except OSError as error:
        if not (is_absence(error) or isinstance(error, PermissionError)):
            raise unreadable(folder, error) from error
    return False


def size_of(file: Location) -> int:
    """Return the file's size in bytes. Raises FileNotFoundError if there is no such file."""
    return file.size() if isinstance(file, BucketPath) else os.stat(str(file)).st_size  # noqa: PTH116


def names_in(folder: Location) -> list[str]:
    """List everything in the folder."""
    if isinstance(folder, BucketPath):
        files, folders = folder.listing()
        return list(folders.union(files))
    return os.listdir(str(folder))  # noqa: PTH208 - a Path for each of millions of names costs seconds


def files_in(folder: Location) -> list[str]:
    """List the names that surely are files. A link may lead nowhere, so it is not among them."""
    if isinstance(folder, BucketPath):
        return list(folder.listing().files)
    return [entry.name for entry in os.scandir(str(folder)) if entry.is_file(follow_symlinks=False)]


def folders_in(folder: Location) -> Iterator[str]:
    """List the folders in the folder, and the links to folders."""
    if isinstance(folder, BucketPath):
        yield from sorted(folder.listing().folders)
    else:
        with os.scandir(str(folder)) as entries:
            yield from (entry.name for entry in entries if _leads_to_folder(entry))


def _leads_to_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError as error:
        if is_absence(error) or isinstance(error, PermissionError):
            return False
        raise


def first_names(folder: Location) -> Collection[str]:
    """List the files at any depth that sort first, where those cost less than the folder's listing. Else none."""
    if isinstance(folder, BucketPath) and folder.bucket.lists_from_anywhere:
        return folder.bucket.page(folder.key)[0]
    return ()


def versions(path: Location) -> list[tuple[str, int, Hashable]]:
    """Return the name, size and version of each file in a folder, or of the file at `path`, whose name is empty."""
    if isinstance(path, BucketPath):
        files = path.listing().files.items() or [("", path.stat())]
        return sorted((name, each.size, each.version) for name, each in files if each)
    places = {entry.name: entry.path for entry in os.scandir(str(path))} if is_folder(path) else {"": str(path)}
    stats = ((name, stat_of(place)) for name, place in places.items())
    return sorted((name, each.st_size, each.st_mtime_ns) for name, each in stats if each and stat.S_ISREG(each.st_mode))


def read_each(place: Location, read: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """`map`, for a function that reads files at `place`. In a bucket, many are read at once."""
    return concurrently(read, items) if isinstance(place, BucketPath) else map(read, items)


def expect(place: Location, files: Iterable[Location], group: Hashable) -> None:
    """Say that these files at `place` are likely to be read together. `group` names their column."""
    if not isinstance(place, BucketPath):
        return
    if new := [file for file in files if isinstance(file, BucketPath) and not file.read_ahead]:
        read_ahead = ReadAhead(place.listings, [Span(file.key, 0, file.size()) for file in new], (place.key, group))
        for file in new:
            file.read_ahead = read_ahead
