"""A path on a disk or in a bucket, and all that differs between the two for whoever reads a source."""

import errno
import os
import re
import stat
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from gtpipe.errors import ArgumentError, ArgumentTypeError, StorageError
from gtpipe.perception.io.buckets.bucket import STORES, Bucket
from gtpipe.perception.io.buckets.concurrency import concurrently
from gtpipe.perception.io.buckets.path import NO_KEY_HAS, BucketPath

Location = Path | BucketPath

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# A Path makes one slash of the two, and on Windows a backslash. One letter is a drive.
_URL = re.compile(r"\s*(?P<scheme>[a-z][a-z0-9+]+):(?P<slashes>[/\\]+)(?P<rest>.*)", re.IGNORECASE | re.DOTALL)
_SIGNED = re.compile(r"[?&](sig|signature|x-amz-[a-z-]+|x-goog-[a-z-]+)=", re.IGNORECASE)
_BUCKET_NAME = re.compile(r"[A-Za-z0-9$][A-Za-z0-9._-]*")
# Windows answers EINVAL for a name that no file can have.
_NOTHING_THERE = errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP, errno.EINVAL


def as_location(path: object, name: str) -> Location:
    """What a user gave as the argument `name`."""
    if isinstance(path, BucketPath):
        return BucketPath.at(path.bucket, path.key)
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"'{name}' must be a path, not {path!r:.80}.")
    text = os.fsdecode(path)
    if (url := _URL.fullmatch(text)) and (url["scheme"].lower() in STORES or url["slashes"].startswith("//")):
        return _in_bucket(url["scheme"].lower(), url["rest"].replace(url["slashes"][0], "/"), name)
    if not text or "\0" in text:
        raise ArgumentError(f"'{name}' must be a path, not {text!r:.80}.")
    return Path(os.path.expanduser(text))  # noqa: PTH111 - Path.expanduser raises for an unknown "~name"


def as_locations(paths: Iterable[object], name: str) -> list[Location]:
    """Thousands in one bucket take no more connections or memory than one."""
    firsts: dict[str, BucketPath] = {}
    found = (as_location(path, name) for path in paths)
    return [
        path if isinstance(path, Path) else path.sharing(firsts.setdefault(path.bucket.url(), path)) for path in found
    ]


def _in_bucket(scheme: str, rest: str, name: str) -> BucketPath:
    # No message repeats the URL, which may hold a key.
    if scheme not in STORES:
        known = ", ".join(f"{each}://" for each in STORES)
        raise ArgumentError(f"'{name}' starts with {scheme}://, but must be a path, or start with one of {known}.")
    bucket, _, key = rest.partition("/")
    if "@" in bucket or ":" in bucket or _SIGNED.search(rest):
        raise ArgumentError(
            f"'{name}' must be {scheme}://BUCKET/FOLDER, with no key or server in it. Those come from the "
            f"environment: {STORES[scheme].keys}, and {STORES[scheme].endpoints[0]}."
        )
    if not _BUCKET_NAME.fullmatch(bucket) or NO_KEY_HAS.search(key):
        raise ArgumentError(
            f"'{name}' must be {scheme}://BUCKET/FOLDER, with only letters, digits, '.', '-' and '_' in BUCKET, "
            "and no control character in FOLDER."
        )
    top = BucketPath.at(Bucket(scheme, bucket), "") / key
    return BucketPath.at(top.bucket, top.key)


def for_users(path: Location) -> Path | str:
    return path if isinstance(path, Path) else str(path)


def absolute(path: Location) -> Location:
    """Links are not followed."""
    return Path(os.path.abspath(path)) if isinstance(path, Path) else path  # noqa: PTH100


def real(path: Location) -> Location:
    """Links are followed."""
    return Path(os.path.realpath(path)) if isinstance(path, Path) else path


def lies_within(path: Location, folder: Location) -> bool:
    """Once links are followed."""
    inner, outer = real(path), real(folder)
    if isinstance(inner, Path):
        return isinstance(outer, Path) and inner.is_relative_to(outer)
    return inner.is_relative_to(outer)


def is_absence(error: OSError) -> bool:
    """Whether the error says that nothing is at a path. Any other leaves that unknown."""
    return error.errno in _NOTHING_THERE


def unreadable(path: object, error: OSError) -> StorageError:
    return StorageError(f"{error.filename or path} cannot be read: {error.strerror or error}.")


def stat_of(path: str | os.PathLike[str], *, follow_symlinks: bool = True) -> os.stat_result | None:
    """None if nothing is there. Unlike `os.path`'s tests, it raises StorageError if the disk cannot say."""
    try:
        return os.stat(path, follow_symlinks=follow_symlinks)  # noqa: PTH116
    except ValueError:  # no file can have this name
        return None
    except OSError as error:
        if is_absence(error):
            return None
        raise unreadable(path, error) from error


def is_file(path: Location) -> bool:
    if isinstance(path, BucketPath):
        return path.is_file()
    return (found := stat_of(path)) is not None and stat.S_ISREG(found.st_mode)


def is_folder(path: Location) -> bool:
    if isinstance(path, BucketPath):
        return path.is_dir()
    return (found := stat_of(path)) is not None and stat.S_ISDIR(found.st_mode)


def is_no_folder(path: Location) -> bool:
    """Whether something else is there right now."""
    if isinstance(path, Path):
        return stat_of(path, follow_symlinks=False) is not None and not is_folder(path)
    # An empty object may stand for the folder.
    return bool(path.key and (entry := path.bucket.head(path.key)) and entry.size)


def may_enter(folder: Location) -> bool:
    """False for a folder that is closed to this user, such as lost+found."""
    if isinstance(folder, BucketPath) or os.access(folder, os.R_OK | os.X_OK):
        return True
    try:
        os.scandir(folder).close()  # `access` gives no reason, and a failing disk is not a closed folder
    except OSError as error:
        if not (is_absence(error) or isinstance(error, PermissionError)):
            raise unreadable(folder, error) from error
    return False


def size_of(file: Location) -> int:
    return file.stat().st_size if isinstance(file, Path) else file.size()


def names_in(folder: Location) -> list[str]:
    if isinstance(folder, Path):
        return os.listdir(folder)  # noqa: PTH208 - a Path for each of millions of names costs seconds
    files, folders = folder.content()
    return list(folders.union(files))


def folders_in(folder: Location) -> Iterator[str]:
    """Their names. A folder of a million images does not cost a system call for each."""
    if isinstance(folder, Path):
        with os.scandir(folder) as entries:
            yield from (
                each.name for each in entries if (_links_to_folder(each) if each.is_symlink() else each.is_dir())
            )
    else:
        yield from sorted(folder.content().folders)


def _links_to_folder(link: os.DirEntry[str]) -> bool:
    try:
        return link.is_dir()
    except OSError as error:
        if is_absence(error) or isinstance(error, PermissionError):
            return False
        raise


def versions(path: Location) -> list[tuple[str, int, int | str]]:
    """Of a file, or of each file in a folder: the name, the size, and what changes when it is written."""
    if isinstance(path, BucketPath):
        files = path.content().files or ({path.name: entry} if (entry := path.entry()) else {})
        return sorted((name, entry.size, entry.version) for name, entry in files.items())
    found: list[Path | os.DirEntry[str]] = list(os.scandir(path)) if is_folder(path) else [path]
    stats = ((file.name, stat_of(file)) for file in found)
    return sorted((name, each.st_size, each.st_mtime_ns) for name, each in stats if each and stat.S_ISREG(each.st_mode))


def read_each(place: Location, read: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """`map`, for a function that reads files at `place`. In a bucket, many are read at once."""
    return map(read, items) if isinstance(place, Path) else concurrently(read, items)


def expect(place: Location, files: Iterable[Location], sort: Hashable) -> None:
    """These files at `place` are likely to be read together, if any is. So are others of the same `sort`."""
    if isinstance(place, BucketPath):
        place.expect((file for file in files if isinstance(file, BucketPath)), sort)
