"""The list of an export's files, by which `--overwrite` knows them and finds those that were edited since."""

import json
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from gtpipe.errors import DataError, DestinationExistsError
from gtpipe.perception.io.locations import read_each
from gtpipe.perception.store import names
from gtpipe.perception.store.files import Files, FileStat, StoredFile

ExportList = dict[str, StoredFile | None]
"""By name. None is for a file that an older version listed, without its size and checksum."""

NO_OBJECTS = b'{"lacks_objects": true}\n'
"""The last line of the list of an export whose labels are all empty."""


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
        try:
            commit = ExportCommit(**json.loads(files.read(name)))
            if all(map(names.SHARD.fullmatch, commit.shards)) and files.has(commit.staged_list):
                found[names.commit_numbers([name])[0]] = commit
        except (ValueError, TypeError, LookupError, RecursionError):
            continue
    return found


def list_line(file: StoredFile) -> bytes:
    return json.dumps([file.name, file.size, f"{file.checksum:016x}"]).encode() + b"\n"


def read_list(files: Files, list_name: str) -> ExportList:
    """The list names itself too. One that is missing or damaged vouches for nothing."""
    listed: ExportList = {names.EXPORT_LIST: None}
    try:
        for entry in map(json.loads, files.read(list_name).removesuffix(NO_OBJECTS).splitlines()):
            if isinstance(entry, str):
                listed[entry] = None
            else:
                name, size, checksum = entry
                listed[name] = StoredFile(name, size, int(checksum, 16))
    except (ValueError, TypeError, RecursionError):
        return {}
    return listed


class EditCheck:
    """Refuses to replace an export whose files have changed. A second call reads only those touched since the first."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._unedited: dict[str, Hashable] = {}

    def __call__(self) -> None:
        files = self._files
        arriving = [read_list(files, commit.staged_list) for commit in unfinished_exports(files).values()]
        in_place = read_list(files, names.EXPORT_LIST)
        if not (in_place or arriving):
            return
        listed = set(in_place).union(*arriving) - {names.EXPORT_LIST}
        stats = files.stats([*listed, names.EXPORT_LIST])
        list_stat = stats.pop(names.EXPORT_LIST, None)

        def is_unedited(name: str) -> bool:
            written = [each[name] for each in (in_place, *arriving) if name in each]
            # An older version's list was written last, so a file that is newer has been changed.
            if None in written and (arriving or (list_stat and stats[name].modified <= list_stat.modified)):
                return True
            return self._is_one_of(stats[name], [file for file in written if file])

        unknown = sorted(name for name, stat in stats.items() if self._unedited.get(name) != stat.version)
        verdicts = read_each(files.root, is_unedited, unknown)
        if edited := [name for name, is_same in zip(unknown, verdicts, strict=True) if not is_same]:
            more = f" and {len(edited) - 1:,} more" if edited[1:] else ""
            raise DestinationExistsError(
                f"{files.root} holds {edited[0]}{more}, edited since gtpipe wrote the export, and --overwrite would "
                "lose the changes. Choose another destination, or move or delete what was edited."
            )
        self._unedited = {name: stat.version for name, stat in stats.items()}

    def _is_one_of(self, stat: FileStat, candidates: Sequence[StoredFile]) -> bool:
        for file in candidates:
            try:
                if file.size == stat.size:
                    self._files.verify(file)
                    return True
            except DataError:
                if not self._files.has(file.name):  # removed just now, so there is nothing to lose
                    return True
        return False
