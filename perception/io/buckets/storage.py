"""A folder in a bucket as a `Storage`."""

import contextlib
import tempfile
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import IO, TypeVar

import numpy as np
import pyarrow as pa

from gtpipe.perception.io.buckets.bucket import BucketError
from gtpipe.perception.io.buckets.concurrency import ReadAhead, Span, concurrently
from gtpipe.perception.io.buckets.path import BucketPath, opened
from gtpipe.perception.io.buckets.requests import PAGE
from gtpipe.perception.io.storage import EntryType, NewFile, Stat, Storage, StoredFile, writing
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.location import Location

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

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

    def stat(self, name: str = "") -> Stat | None:
        return (self.root / name if name else self.root).stat()

    def is_folder(self) -> bool:
        return self.root.is_dir()

    def entries(self) -> Iterable[tuple[str, EntryType]]:
        files, folders = self.root.listing()
        return (dict.fromkeys(files, EntryType.FILE) | dict.fromkeys(sorted(folders), EntryType.FOLDER)).items()

    def list(self, folder: str = "", *, deep: bool = True) -> Iterator[str]:
        key = (self.root / folder).key
        found = self._bucket.walk(key) if deep else self._bucket.folder(key)[0].items()
        return (folder + name for name, _ in found)

    def has(self, name: str) -> bool:
        return self._bucket.head((self.root / name).key) is not None

    def is_occupied(self) -> bool:
        stat = self._bucket.head(self.root.key)
        return stat is not None and stat.size > 0  # an empty object may stand for the folder

    def stats(self, names: Collection[str]) -> dict[str, Stat]:
        wanted = set(names)
        return {name: stat for name, stat in self._bucket.walk(self.root.key) if name in wanted}

    def read(self, name: str) -> bytes:
        with self._reading(name):
            return bytes(self._bucket.get(self._prefix + name)[0])

    def read_into(self, file: StoredFile, offset: int, out: Array) -> None:
        span = Span(self._prefix + file.name, offset, offset + len(out))
        with self._reading(file.name):
            content, size = self._read_ahead.get(span) if self._read_ahead else self._bucket.get(span.key, span[1:])
        self._check_size(file, size)
        if len(content) < len(out):
            raise self.damaged(file.name, "it is cut off")
        out[:] = np.frombuffer(content, np.uint8)

    def view(self, file: StoredFile, offset: int, length: int) -> Array:
        out = np.empty(length, np.uint8)
        self.read_into(file, offset, out)
        return out

    @contextlib.contextmanager
    def open(self, file: StoredFile) -> Iterator[IO[bytes]]:
        self.view(file, 0, 0)  # checks the size
        with self._reading(file.name):
            yield opened(self._bucket, self._prefix + file.name, file.size)

    def create(self, name: str) -> NewFile:
        return _Upload(self.root / name, name)

    def publish(self, name: str, content: bytes) -> bool:
        return self._bucket.create(self._prefix + name, content)

    def replace(self, name: str, content: bytes) -> None:
        self._bucket.put(self._prefix + name, content)

    def delete(self, *names: str, or_raise: bool = False) -> None:
        keys = [self._prefix + name for name in names]
        with contextlib.nullcontext() if or_raise else contextlib.suppress(BucketError):
            list(concurrently(self._bucket.delete, (keys[at : at + PAGE] for at in range(0, len(keys), PAGE))))

    def first_names(self) -> Collection[str]:
        return self._bucket.page(self.root.key)[0] if self._bucket.lists_from_anywhere else ()

    def each(self, function: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
        return concurrently(function, items)

    def expecting(self, files: Sequence[StoredFile], offsets: Array, lengths: Array) -> Storage:
        if not len(files):
            return self
        keys = (self._prefix + file.name for file in files)
        spans = map(Span, keys, offsets.tolist(), (offsets + lengths).tolist())
        column_folder = self._prefix + files[0].name.rpartition("/")[0]
        return BucketStorage(self.root, ReadAhead(self.root.listings, spans, column_folder))

    def expect(self, paths: Iterable[Location], group: Hashable) -> None:
        new = [path for path in paths if isinstance(path, BucketPath) and not path.read_ahead]
        if new:
            spans = [Span(path.key, 0, path.size()) for path in new]
            read_ahead = ReadAhead(self.root.listings, spans, (self.root.key, group))
            for path in new:
                path.read_ahead = read_ahead

    def copy(self, file: StoredFile, new_name: str) -> None:
        if file.size > _LARGEST_COPY:
            return super().copy(file, new_name)
        with self._reading(file.name):
            self._bucket.copy(self._prefix + file.name, self._prefix + new_name)


class _Upload(NewFile):
    """A file that waits here until it is finished, so that its upload can be repeated and is never left half done."""

    def __init__(self, path: BucketPath, name: str) -> None:
        super().__init__(name)
        self._path = path
        self._stream = tempfile.SpooledTemporaryFile(_HELD_IN_MEMORY, prefix="gtpipe-")  # noqa: SIM115 - see `close`

    def _append(self, content: bytes | pa.Buffer) -> int:
        with writing(tempfile.gettempdir()):
            return self._stream.write(content)

    def _finish(self) -> None:
        with writing(tempfile.gettempdir()):
            self._stream.seek(0)
        self._path.bucket.put(self._path.key, self._stream if self.size > _HELD_IN_MEMORY else self._stream.read())
        self.close()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.close()
