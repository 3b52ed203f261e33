"""One writer's hold on a folder, and its journal of finished shards."""

import contextlib
import itertools
import json
from collections.abc import Callable
from pathlib import Path

import xxhash

from gtpipe.errors import DataError, DestinationExistsError
from gtpipe.perception.io.locations import read_each
from gtpipe.perception.model.captures import Skipped
from gtpipe.perception.model.distributed_map import spread
from gtpipe.perception.store import names
from gtpipe.perception.store.files import Files, LocalFiles, unwritable
from gtpipe.perception.store.sink import ShardRecord

# Of the entries. A new number keeps a run from resuming from those that it would misread, or whose cells it would
# cut in another way.
_FORM = 5


class Journal:
    """`job` stands for all that decides the output. With None, no shard is noted and none is resumed."""

    def __init__(self, files: Files, job: str | None) -> None:
        self._files, self._job = files, job

    def note(self, shard: ShardRecord) -> bool:
        """Says whether a later run could resume from it."""
        if self._job is not None:
            body = json.dumps(shard).encode()
            self._files.write(names.journal_file(shard.number), [self._seal(body), b"\n", body])
        return self._job is not None

    def noted(self, is_whole: Callable[[ShardRecord], bool]) -> dict[int, ShardRecord]:
        """The shards that this job has finished, and whose files are still as they were written."""

        def whole(name: str) -> ShardRecord | None:
            with contextlib.suppress(DataError):
                seal, _, body = self._files.read(name).partition(b"\n")
                if self._job is not None and seal == self._seal(body):
                    number, rows, details, skipped, *rest = json.loads(body)
                    shard = ShardRecord(number, rows, details, [Skipped(*each) for each in skipped], *rest)
                    return shard if is_whole(shard) else None
            return None

        entries = filter(names.JOURNAL.fullmatch, self._files.list(deep=False))
        return {shard.number: shard for shard in read_each(self._files.root, whole, entries) if shard}

    def own_entries(self) -> list[str]:
        """The files in which this job's shards are noted."""
        return list(map(names.journal_file, self.noted(lambda _: True)))

    def _seal(self, body: bytes) -> bytes:
        """An entry that is cut off, and one of another job or form, fail the same test."""
        return xxhash.xxh3_128_hexdigest(f"{_FORM} {self._job}\n".encode() + body).encode()


class Claim(Journal):
    """With a lock that the system releases when its process dies, however it dies."""

    def __init__(self, files: LocalFiles, job: str | None, destination: Path) -> None:
        import filelock  # only writers should wait for it

        super().__init__(files, job)
        self._destination = destination
        self._path = files.root / names.LOCK
        self._lock = filelock.FileLock(self._path, blocking=False, thread_local=False)
        self._new_folders: list[Path] = []

    @property
    def is_held(self) -> bool:
        return self._lock.is_locked

    def noted(self, is_whole: Callable[[ShardRecord], bool]) -> dict[int, ShardRecord]:
        """On a disk `is_whole` reads every byte, so a cluster's workers call it."""
        shards = list(super().noted(lambda _: True).values())
        return {shard.number: shard for shard in itertools.compress(shards, list(spread(is_whole, shards)))}

    def take(self) -> None:
        root = self._path.parent
        try:
            self._new_folders = [folder for folder in (root, *root.parents) if not folder.exists()]
            root.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except TimeoutError:
            self._new_folders = []
            raise DestinationExistsError(
                f"Another run is writing {self._destination}. Wait for it to end, or choose another destination."
            ) from None
        except OSError as error:
            raise unwritable(self._path, error) from error

    def release(self) -> None:
        """Let go, and remove the folders made for the claim if nothing is left in them."""
        if self.is_held:
            # Removed while held, or a second writer could lock the old file and a third a new one. Windows
            # refuses that, and there the library removes the file itself.
            self._files.delete(names.LOCK)
            self._lock.release()
        with contextlib.suppress(OSError):
            for folder in self._new_folders:
                folder.rmdir()
