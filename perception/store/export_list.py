"""The list of an export's files, by which `--overwrite` knows them and finds those that were edited since."""

import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gtpipe.errors import DestinationExistsError
from gtpipe.perception.io.locations import read_each
from gtpipe.perception.io.storage import Stat, Storage, StoredFile
from gtpipe.perception.store import names

ExportList = dict[str, StoredFile | None]
"""The files by name. None is for a file that version 0.1 listed, without its size and checksum."""

NO_OBJECTS = b'{"lacks_objects": true}\n'
"""The last line of the list of an export whose labels are all empty."""


class ExportCommit(NamedTuple):
    """The staged shards that an export in a bucket consists of. The last holds the list of all its files."""

    job: str | None
    shards: list[str]

    @property
    def staged_list(self) -> str:
        """The name of that list. It is removed once the export is in place."""
        return f"{names.STAGE}{self.shards[-1]}/{names.EXPORT_LIST}"


def unfinished_exports(storage: Storage) -> dict[int, ExportCommit]:
    """Find the exports that are committed but not yet copied into place, by the number of their commit."""
    found = {}
    for name in filter(names.EXPORT_COMMIT.fullmatch, storage.list(names.EXPORT_COMMITS)):
        try:
            commit = ExportCommit(**json.loads(storage.read(name)))
            if all(map(names.SHARD.fullmatch, commit.shards)) and storage.stat(commit.staged_list):
                found[names.latest_commit([name])] = commit
        except (ValueError, TypeError, LookupError, RecursionError):
            continue
    return found


def list_lines(staged: Iterable[StoredFile], lacks_objects: bool) -> Iterator[bytes]:
    """Yield the content of the list of these staged files."""
    for file in staged:
        yield json.dumps([names.exported_name(file.name), file.size, f"{file.checksum:016x}"]).encode() + b"\n"
    if lacks_objects:
        yield NO_OBJECTS


def read_list(storage: Storage, list_name: str) -> ExportList:
    """Read a list, which names itself too. One that is missing or damaged names nothing."""
    listed: ExportList = {names.EXPORT_LIST: None}
    try:
        for entry in map(json.loads, storage.read(list_name).removesuffix(NO_OBJECTS).splitlines()):
            if isinstance(entry, str):
                listed[entry] = None
            else:
                name, size, checksum = entry
                listed[name] = StoredFile(name, size, int(checksum, 16))
    except (ValueError, TypeError, RecursionError):
        return {}
    return listed


class EditCheck:
    """Finds the files of an export that were edited after gtpipe wrote them."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._unedited: dict[str, Stat] = {}

    def check(self) -> None:
        """Raise if there are any. A second call reads only the files that were touched since the first."""
        storage = self._storage
        arriving = [read_list(storage, commit.staged_list) for commit in unfinished_exports(storage).values()]
        in_place = read_list(storage, names.EXPORT_LIST)
        if not (in_place or arriving):
            return
        stats = storage.stats(set(in_place).union(*arriving))
        list_stat = stats.pop(names.EXPORT_LIST, None)

        def is_unedited(name: str) -> bool:
            written = [each[name] for each in (in_place, *arriving) if name in each]
            # A list without checksums was written last, so a file that is newer has been changed.
            if None in written and (arriving or (list_stat and stats[name].modified <= list_stat.modified)):
                return True
            candidates = [file for file in written if file and file.size == stats[name].size]
            # A file that was removed just now has no changes to lose.
            return any(not storage.find_damage(file) or not storage.stat(name) for file in candidates)

        unknown = sorted(name for name, stat in stats.items() if self._unedited.get(name) != stat)
        verdicts = read_each(storage.root, is_unedited, unknown)
        if edited := [name for name, is_same in zip(unknown, verdicts, strict=True) if not is_same]:
            more = f" and {len(edited) - 1:,} more" if len(edited) > 1 else ""
            raise DestinationExistsError(
                f"{storage.root} holds {edited[0]}{more}, edited since gtpipe wrote the export, "
                "and `overwrite=True` would lose the changes. "
                "Choose another destination, or move or delete what was edited."
            )
        self._unedited = stats
