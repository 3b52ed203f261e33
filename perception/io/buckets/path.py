"""A place in a bucket, with as much of `pathlib.Path` as reading a source takes."""

import errno
import io
import posixpath
import re
from collections.abc import Hashable, Iterable
from pathlib import PurePosixPath
from typing import IO, Any, Literal

from gtpipe.perception.io.buckets.bucket import Bucket
from gtpipe.perception.io.buckets.concurrency import ReadAhead, Span
from gtpipe.perception.io.buckets.listing import Folder, Listing, Memory
from gtpipe.perception.io.buckets.requests import Entry

NO_KEY_HAS = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")

# An open file fetches little at first, for a header, and more each time that it is read on.
_FIRST_BLOCK, _LARGEST_BLOCK = 64 << 10, 16 << 20


class BucketPath:
    """It remembers listings, and shares them with the paths made from it. `at` gives one that knows nothing yet."""

    __slots__ = ("_ahead", "_listing", "key")

    def __init__(self, listing: Listing, key: str) -> None:
        self._listing, self.key = listing, key
        self._ahead: ReadAhead | None = None

    @classmethod
    def at(cls, bucket: Bucket, key: str) -> "BucketPath":
        return cls(Listing(Memory(bucket), key), key)

    def sharing(self, other: "BucketPath") -> "BucketPath":
        """With the connections and the listings of another path in the same bucket."""
        return BucketPath(Listing(other._listing.memory, self.key), self.key)

    def __reduce__(self) -> tuple[Any, ...]:
        return BucketPath, (self._listing, self.key)

    def __str__(self) -> str:
        return self.bucket.url(self.key)

    def __repr__(self) -> str:
        return f"BucketPath({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BucketPath) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __truediv__(self, name: str) -> "BucketPath":
        return BucketPath(self._listing, posixpath.normpath(f"/{self.key}/{name}").lstrip("/"))

    @property
    def bucket(self) -> Bucket:
        return self._listing.bucket

    @property
    def parent(self) -> "BucketPath":
        return self / ".."

    @property
    def parts(self) -> tuple[str, ...]:
        return self.bucket.name, *filter(None, self.key.split("/"))

    @property
    def name(self) -> str:
        return self.parts[-1]

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    def is_relative_to(self, other: object) -> bool:
        return isinstance(other, BucketPath) and f"{self}/".startswith(f"{other}/")

    def exists(self) -> bool:
        return self.is_dir() or self.is_file()

    def is_dir(self) -> bool:
        return not NO_KEY_HAS.search(self.key) and self._listing.is_folder(self.key)

    def is_file(self) -> bool:
        return self.entry() is not None

    def entry(self) -> Entry | None:
        return None if NO_KEY_HAS.search(self.key) else self._listing.file(self.key)

    def content(self) -> Folder:
        return self._listing.folder(self.key)

    def size(self) -> int:
        if (entry := self.entry()) is None:
            raise FileNotFoundError(errno.ENOENT, "No such object", str(self))
        return entry.size

    def read_bytes(self) -> bytes:
        if self._ahead:
            content, size = self._ahead.get(Span(self.key, 0, self.size()))
            if len(content) == size:
                return bytes(content)
        return bytes(self.bucket.get(self.key)[0])

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        return opened(self.bucket, self.key, self.size())

    @staticmethod
    def expect(paths: Iterable["BucketPath"], sort: Hashable) -> None:
        """These are likely to be read together, each as a whole."""
        if fresh := [path for path in paths if not path._ahead]:
            spans = [Span(path.key, 0, path.size()) for path in fresh]
            ahead = ReadAhead(fresh[0].bucket, spans, fresh[0]._listing.habits, sort)
            for path in fresh:
                path._ahead = ahead


def opened(bucket: Bucket, key: str, size: int) -> IO[bytes]:
    """An object as a file that fetches only the parts that are read."""
    return io.BufferedReader(_Ranges(bucket, key, size))


class _Ranges(io.RawIOBase):
    def __init__(self, bucket: Bucket, key: str, size: int) -> None:
        self._bucket, self._key, self._size = bucket, key, size
        self._place = self._block_start = 0
        self._block = memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (place := offset + (0, self._place, self._size)[whence]) < 0:
            raise OSError(errno.EINVAL, "Invalid argument")
        self._place = place
        return place

    def readinto(self, buffer: Any) -> int:
        if self._place >= self._size:
            return 0
        block_end = self._block_start + len(self._block)
        if not self._block_start <= self._place < block_end:
            onward = min(4 * len(self._block), _LARGEST_BLOCK) if self._place == block_end else 0
            length = max(len(buffer), onward, _FIRST_BLOCK)
            # Near the end it reaches back, since archives and tables are read from there.
            start = max(min(self._place, self._size - length), 0)
            self._block, self._block_start = self._bucket.get(self._key, (start, start + length))[0], start
        part = self._block[self._place - self._block_start :][: len(buffer)]
        buffer[: len(part)] = part
        self._place += len(part)
        return len(part)
