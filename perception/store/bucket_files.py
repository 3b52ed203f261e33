"""A dataset's files in an object store."""

import contextlib
import functools
import io
import tempfile
from collections.abc import Collection, Hashable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from gtpipe.perception.io.buckets.bucket import BucketError
from gtpipe.perception.io.buckets.concurrency import ReadAhead, Span, concurrently
from gtpipe.perception.io.buckets.path import BucketPath, opened
from gtpipe.perception.io.buckets.requests import PAGE
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.store.files import Files, FileStat, NewFile, StoredFile, unwritable

_HELD_IN_MEMORY = 8 << 20
# S3 copies no more in one request.
_LARGEST_COPY = 5 << 30


class BucketFiles(Files):
    """No listing is remembered, since writers decide by them."""

    is_local = False
    root: BucketPath

    def __init__(self, root: BucketPath, ahead: ReadAhead | None = None) -> None:
        self.root, self._bucket, self._ahead = root, root.bucket, ahead
        self._prefix = f"{root.key}/" if root.key else ""
        self._habits: dict[Hashable, bool] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return BucketFiles, (self.root,)

    def path_of(self, file: StoredFile) -> str:
        return f"{self.root}/{file.name}"

    def read(self, name: str) -> bytes:
        with self._reading(name):
            return bytes(self._bucket.get(self._prefix + name)[0])

    def read_into(self, file: StoredFile, offset: int, out: Array) -> None:
        span = Span(self._prefix + file.name, offset, offset + len(out))
        with self._reading(file.name):
            content, size = self._ahead.get(span) if self._ahead else self._bucket.get(span.key, span[1:])
        self._check_size(file, size)
        if len(content) < len(out):
            raise self.damaged(file.name, "it is cut off")
        out[:] = np.frombuffer(content, np.uint8)

    def expecting(self, files: Sequence[StoredFile], offsets: Array, lengths: Array) -> "BucketFiles":
        if not len(files):
            return self
        keys = (self._prefix + file.name for file in files)
        spans = map(Span, keys, offsets.tolist(), (offsets + lengths).tolist())
        column = files[0].name.rpartition("/")[0]
        return BucketFiles(self.root, ReadAhead(self._bucket, spans, self._habits, column))

    def map(self, file: StoredFile) -> Array:
        self.read_into(file, 0, content := np.empty(file.size, np.uint8))
        return content

    @contextlib.contextmanager
    def open(self, file: StoredFile) -> Iterator[IO[bytes]]:
        with self._reading(file.name):
            self.read_into(file, 0, np.empty(0, np.uint8))
            yield opened(self._bucket, self._prefix + file.name, file.size)

    def create(self, name: str) -> NewFile:
        return _Upload(self.root / name, name)

    def publish(self, name: str, content: bytes) -> bool:
        return self._bucket.create(self._prefix + name, content)

    def list(self, folder: str = "", *, deep: bool = True) -> Iterator[str]:
        key = (self.root / folder).key
        found = (name for name, _ in self._bucket.walk(key)) if deep else self._bucket.folder(key)[0]
        return (folder + name for name in found)

    def sizes(self, folder: str = "") -> dict[str, int]:
        """Of every file in `folder`, which is as for `list`."""
        return {folder + name: entry.size for name, entry in self._bucket.walk((self.root / folder).key)}

    def stats(self, names: Collection[str]) -> dict[str, FileStat]:
        wanted = set(names)
        found = self._bucket.walk(self.root.key)
        return {name: FileStat(each.size, each.modified, each.version) for name, each in found if name in wanted}

    def has(self, name: str) -> bool:
        return self._bucket.head(self._prefix + name) is not None

    def copy(self, name: str, size: int, new_name: str) -> None:
        """Replaces what has the new name."""
        with self._reading(name):
            if size <= _LARGEST_COPY:
                self._bucket.copy(self._prefix + name, self._prefix + new_name)
            else:
                stream = opened(self._bucket, self._prefix + name, size)
                self.write(new_name, iter(functools.partial(stream.read, _HELD_IN_MEMORY), b""))

    def delete(self, *names: str) -> None:
        with contextlib.suppress(BucketError):
            self.delete_or_raise(*names)

    def delete_or_raise(self, *names: str) -> None:
        keys = [self._prefix + name for name in names]
        list(concurrently(self._bucket.delete, (keys[at : at + PAGE] for at in range(0, len(keys), PAGE))))

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise self._unreadable(name, error) from None


class _Upload(NewFile):
    """The file waits here until it is finished, so that an upload can be tried again and none is left half done."""

    def __init__(self, path: BucketPath, name: str) -> None:
        super().__init__(name)
        self._path = path
        self._stream: IO[bytes] = io.BytesIO()

    def _append(self, content: bytes | pa.Buffer) -> int:
        with self._reporting():
            if isinstance(held := self._stream, io.BytesIO) and self.size + len(content) > _HELD_IN_MEMORY:
                self._stream = tempfile.TemporaryFile(prefix="gtpipe-")  # noqa: SIM115 - see `close`
                self._stream.write(held.getbuffer())
            return self._stream.write(content)

    def _finish(self) -> None:
        with self._reporting():
            self._stream.flush()
        self._path.bucket.put(self._path.key, held.getvalue() if isinstance(held := self._stream, io.BytesIO) else held)
        self.close()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.close()

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise unwritable(Path(tempfile.gettempdir()), error) from error
