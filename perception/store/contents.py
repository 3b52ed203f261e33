"""What a destination already holds, and which of it is gtpipe's to replace."""

import itertools
from collections.abc import Callable, Collection, Iterable

from gtpipe.errors import DataError, DestinationExistsError
from gtpipe.perception.io.locations import Location, is_no_folder
from gtpipe.perception.store import names
from gtpipe.perception.store.export_list import read_list, unfinished_exports
from gtpipe.perception.store.files import Files, StoredFile
from gtpipe.perception.store.manifest import is_unfinished, load_manifest, shard_from_text
from gtpipe.perception.store.sink import ShardRecord


def replaceable_files(path: Location, overwrite: bool) -> list[str]:
    """The files at `path` that gtpipe wrote, and a trainer's caches of them, which must not outlive them.

    Raises if there are others, or finished ones without `overwrite`.
    """
    files = Files.at(path)
    is_empty = next(files.list(), None) is None  # first, since only a listing's error says what is wrong with a bucket
    if is_no_folder(files.root):
        raise DestinationExistsError(f"{files.root} exists and is not a folder. Choose another destination.")
    if is_empty:
        return []
    arriving = unfinished_exports(files).values()
    lists = [names.EXPORT_LIST, *(commit.staged_list for commit in arriving)]
    exported, present = set().union(*(read_list(files, each) for each in lists)), []
    for name in files.list():
        if name in exported or names.WRITTEN_BY_GTPIPE.fullmatch(name) or _is_trainers_cache(name, exported):
            present.append(name)
        elif not (names.LITTER.fullmatch(name) or names.LABEL_CACHE.fullmatch(name)):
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


def _is_trainers_cache(name: str, exported: Collection[str]) -> bool:
    if image := names.IMAGE_CACHE.fullmatch(name):
        return any(image[1] + suffix in exported for suffix in (".png", ".jpg"))
    return bool(exported and names.LABEL_CACHE.fullmatch(name))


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
