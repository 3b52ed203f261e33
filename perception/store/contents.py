"""What a destination already holds, and which of it is gtpipe's to replace."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gtpipe.errors import DataError, DestinationExistsError, StorageError
from gtpipe.perception.buckets.bucket import BucketError
from gtpipe.perception.locations import Location, is_no_folder
from gtpipe.perception.sink import ShardRecord
from gtpipe.perception.store import names
from gtpipe.perception.store.files import Files, StoredFile
from gtpipe.perception.store.manifest import is_unfinished, load_manifest, shard_from_text


class ExportCommit(NamedTuple):
    """In a bucket: the staged shards that an export consists of. The last holds the list of all its files."""

    job: str | None
    shards: list[str]

    @property
    def staged_list(self) -> str:
        return f"{names.STAGE}{self.shards[-1]}/{names.EXPORT_LIST}"


def unfinished_exports(files: Files) -> dict[int, ExportCommit]:
    """By number, those that are committed but not yet copied into place."""
    found = {}
    for name in filter(names.EXPORT_COMMIT.fullmatch, files.list(names.EXPORT_COMMITS)):
        with contextlib.suppress(ValueError, TypeError, LookupError, RecursionError):
            commit = ExportCommit(**json.loads(files.read(name)))
            if all(map(names.SHARD.fullmatch, commit.shards)) and files.has(commit.staged_list):
                found[names.commit_numbers([name])[0]] = commit
    return found


def replaceable_files(path: Location, overwrite: bool) -> list[str]:
    """The files at `path` that gtpipe wrote. Raises if there are others, or finished ones without `overwrite`."""
    files = Files.at(path)
    is_empty = next(files.list(), None) is None  # first, since only a listing's error says what is wrong with a bucket
    if is_no_folder(files.root):
        raise DestinationExistsError(f"{files.root} exists and is not a folder. Choose another destination.")
    if is_empty:
        return []
    arriving = unfinished_exports(files).values()
    lists = [names.EXPORT_LIST, *(commit.staged_list for commit in arriving)]
    exported, present = set().union(*(exported_files(files, each) for each in lists)), []
    for name in files.list():
        if name in exported or names.WRITTEN_BY_GTPIPE.fullmatch(name):
            present.append(name)
        elif not names.LITTER.fullmatch(name):
            raise _foreign(files, name)
    manifests = [name for name in present if names.MANIFEST.fullmatch(name)]
    is_at_issue = present and not overwrite and not arriving
    if is_at_issue and (exported or any(map(files.read, manifests)) or not _is_begun(files, present)):
        raise DestinationExistsError(
            f"{files.root} already holds a dataset. Pass --overwrite to replace it, or choose another destination."
        )
    if present and present == manifests:
        # Unlike the other names, this one could be another program's.
        try:
            load_manifest(files)
        except DataError:
            raise _foreign(files, present[0]) from None
    return present


def _is_begun(files: Files, present: list[str]) -> bool:
    return is_unfinished(files) or all(name.startswith(names.STAGE) for name in present)


def exported_files(files: Files, list_name: str) -> set[str]:
    """What an export says that it consists of."""
    try:
        return {names.EXPORT_LIST, *map(json.loads, files.read(list_name).splitlines())}
    except BucketError:
        raise
    except (StorageError, ValueError, TypeError, RecursionError):
        return set()


def remove(delete: Callable[..., None], doomed: Iterable[str]) -> None:
    # Manifests go first, so that none is left without its files; last goes what marks the rest as gtpipe's.
    def turn(name: str) -> int:
        is_mark = name.endswith(names.EXPORT_LIST) or name.startswith(names.EXPORT_COMMITS)
        return -1 if name.startswith(names.MANIFESTS) else int(is_mark)

    for _, group in itertools.groupby(sorted(doomed, key=turn), turn):
        delete(*group)


def files_of(shard: ShardRecord) -> list[StoredFile]:
    """Those of a dataset's shard."""
    return shard_from_text(shard.details["shard"]).files if shard.rows else []


def lost_race(files: Files) -> DestinationExistsError:
    return DestinationExistsError(
        f"Another run finished writing {files.root} first, so this one's output was dropped. "
        "Choose another destination, or run again with --overwrite."
    )


def removed_meanwhile(files: Files, name: str) -> DataError:
    return DataError(f"{files.root / name} was removed while the dataset was being written. Run the command again.")


def _foreign(files: Files, name: str) -> DestinationExistsError:
    return DestinationExistsError(
        f"{files.root} holds {name}, which gtpipe did not write, and --overwrite replaces only what it did. "
        "Choose another destination, or empty this one yourself."
    )
