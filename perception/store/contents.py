"""What a destination already holds, and which of it is gtpipe's to replace."""

import itertools
from collections.abc import Collection, Iterable, Iterator

from gtpipe.errors import DataError, DestinationExistsError
from gtpipe.perception.io.locations import is_occupied, storage_at
from gtpipe.perception.io.storage import Storage
from gtpipe.perception.model.location import Location
from gtpipe.perception.store import names
from gtpipe.perception.store.export_list import read_list, unfinished_exports
from gtpipe.perception.store.manifest import load_manifest


def replaceable_files(path: Location, overwrite: bool) -> list[str]:
    """List the files at `path` that a new result would replace.

    Raises if it holds files that gtpipe did not write, or a finished result and `overwrite` is false.
    """
    storage = storage_at(path)
    is_empty = not any(storage.list())  # first, since only a listing's error says what is wrong with a bucket
    if is_occupied(path):
        raise DestinationExistsError(f"{storage.root} exists and is not a folder. Choose another destination.")
    if is_empty:
        return []
    present = list(own_files(storage, refuses_others=True))
    manifests = list(filter(names.MANIFEST.fullmatch, present))
    if present and not overwrite and _is_finished(storage, present, manifests):
        held = "an export" if names.EXPORT_LIST in present else "a dataset"
        raise DestinationExistsError(
            f"{storage.root} already holds {held}. Pass `overwrite=True` to replace it, or choose another destination."
        )
    if present and present == manifests:
        # Unlike the other names, this one could be another program's.
        try:
            load_manifest(storage)
        except DataError:
            raise _foreign(storage, present[0]) from None
    return present


def own_files(storage: Storage, refuses_others: bool = False) -> Iterator[str]:
    """List the files that gtpipe wrote, and a trainer's caches of them, which must not outlive them."""
    lists = [names.EXPORT_LIST, *(commit.staged_list for commit in unfinished_exports(storage).values())]
    exported = set[str]().union(*(read_list(storage, each) for each in lists))
    for name in storage.list():
        if name in exported or names.WRITTEN_BY_GTPIPE.fullmatch(name) or _is_trainers_cache(name, exported):
            yield name
        elif refuses_others and not (names.LITTER.fullmatch(name) or names.LABEL_CACHE.fullmatch(name)):
            raise _foreign(storage, name)


def remove(storage: Storage, files: Iterable[str], or_raise: bool = False) -> None:
    """Remove gtpipe's files, in an order in which an interruption does no harm."""

    def rank(name: str) -> int:
        if name.startswith(names.MANIFESTS):
            return 0  # no manifest is left without its files
        marks_the_rest = name.endswith(names.EXPORT_LIST) or name.startswith(names.EXPORT_COMMITS)
        return 2 if marks_the_rest else 1

    for _, group in itertools.groupby(sorted(files, key=rank), rank):
        storage.delete(*group, or_raise=or_raise)
    storage.prune()


def _is_finished(storage: Storage, present: Collection[str], manifests: Iterable[str]) -> bool:
    """Whether the files are a result, rather than the work of a writer that has not ended."""
    if unfinished_exports(storage):
        return False
    if names.EXPORT_LIST in present or any(map(storage.read, manifests)):
        return True
    return not (any(map(names.MARKER.fullmatch, present)) or all(name.startswith(names.STAGE) for name in present))


def _is_trainers_cache(name: str, exported: Collection[str]) -> bool:
    if image := names.IMAGE_CACHE.fullmatch(name):
        return any(image[1] + suffix in exported for suffix in (".png", ".jpg"))
    return bool(exported and names.LABEL_CACHE.fullmatch(name))


def _foreign(storage: Storage, name: str) -> DestinationExistsError:
    return DestinationExistsError(
        f"{storage.root} holds {name}, which gtpipe did not write, and `overwrite=True` replaces only what it did. "
        "Choose another destination, or empty this one yourself."
    )
