"""A folder in a bucket as a `Storage`."""

import contextlib
import io
import tempfile
from collections.abc import Collection, Iterator, Sequence
from typing import IO

import numpy as np

from gtpipe.perception.io.buckets.bucket import BucketError
from gtpipe.perception.io.buckets.concurrency import ReadAhead, Span, concurrently
from gtpipe.perception.io.buckets.path import BucketPath, ObjectReader
from gtpipe.perception.io.buckets.requests import PAGE
from gtpipe.perception.io.storage import NewFile, Stat, Storage, StoredFile
from gtpipe.perception.model.element_type import Array

_HELD_IN_MEMORY = 8 << 20
# S3 copies no more in one request.
_LARGEST_COPY = 5 << 30


class BucketStorage(Storage):
    """The objects whose keys start with one folder's."""

    is_local = False
    root: BucketPath

    def __init__(self, root: BucketPath, read_ahead: ReadAhead | None = None) -> None:
        self.root, self._bucket, self._read_ahead = root, root.bucket, read_ahead
        self._prefix = f"{root.key}/" if root.key else ""

    def __reduce__(self) -> tuple[type["BucketStorage"], tuple[BucketPath]]:
        return BucketStorage, (self.root,)

    def list(self, folder: str = "", *, deep: bool = True) -> Iterator[str]:
        key = (self.root / folder).key
        found = self._bucket.walk(key) if deep else self._bucket.folder(key)[0].items()
        return (folder + name for name, _ in found)

    def stat(self, name: str) -> Stat | None:
        return self._bucket.head(self._prefix + name)

    def stats(self, names: Collection[str]) -> dict[str, Stat]:
        wanted = set(names)
        return {name: stat for name, stat in self._bucket.walk(self.root.key) if name in wanted}

    def read_into(self, file: StoredFile, offset: int, out: Array) -> None:
        span = Span(self._prefix + file.name, offset, offset + len(out))
        with self._reading(file.name):
            content, size = self._read_ahead.get(span) if self._read_ahead else self._bucket.get(span.key, span[1:])
        self._check_size(file, size)
        if len(content) < len(out):
            raise self.damaged(file.name, "it is cut off")
        out[:] = np.frombuffer(content, np.uint8)

    @contextlib.contextmanager
    def open(self, file: StoredFile) -> Iterator[IO[bytes]]:
        self.view(file, 0, 0)  # checks the size
        with self._reading(file.name):
            yield io.BufferedReader(ObjectReader(self._bucket, self._prefix + file.name, file.size))

    def create(self, name: str) -> NewFile:
        # The file waits here until it is finished, so that its upload can be repeated and is never left half done.
        spool = tempfile.SpooledTemporaryFile(_HELD_IN_MEMORY, prefix="gtpipe-")  # noqa: SIM115 - NewFile closes it

        def upload() -> None:
            is_large = spool.tell() > _HELD_IN_MEMORY
            spool.seek(0)
            self._bucket.put(self._prefix + name, spool if is_large else spool.read())

        return NewFile(name, spool, tempfile.gettempdir(), upload)

    def publish(self, name: str, content: bytes) -> bool:
        return self._bucket.create(self._prefix + name, content)

    def replace(self, name: str, content: bytes) -> None:
        self._bucket.put(self._prefix + name, content)

    def delete(self, *names: str, or_raise: bool = False) -> None:
        keys = [self._prefix + name for name in names]
        with contextlib.nullcontext() if or_raise else contextlib.suppress(BucketError):
            list(concurrently(self._bucket.delete, (keys[at : at + PAGE] for at in range(0, len(keys), PAGE))))

    def expecting(self, files: Sequence[StoredFile], offsets: Array, lengths: Array) -> Storage:
        if not len(files):
            return self
        keys = (self._prefix + file.name for file in files)
        spans = map(Span, keys, offsets.tolist(), (offsets + lengths).tolist())
        column_folder = self._prefix + files[0].name.rpartition("/")[0]
        return BucketStorage(self.root, ReadAhead(self.root.listings, spans, column_folder))

    def copy(self, file: StoredFile, new_name: str) -> None:
        if file.size > _LARGEST_COPY:
            return super().copy(file, new_name)
        with self._reading(file.name):
            self._bucket.copy(self._prefix + file.name, self._prefix + new_name)
