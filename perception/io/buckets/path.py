"""A place in a bucket, with as much of `pathlib.Path` as reading a source takes."""

import errno
import io
import posixpath
import re
from pathlib import PurePosixPath
from typing import IO, Any, Literal

from gtpipe.perception.io.buckets.bucket import Bucket
from gtpipe.perception.io.buckets.concurrency import ReadAhead, Span
from gtpipe.perception.io.buckets.listing import Folder, Listings
from gtpipe.perception.io.storage import Stat

FORBIDDEN_IN_NAMES = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")

# An open file fetches little at first, for a header, and more each time that it is read on.
_FIRST_BLOCK, _LARGEST_BLOCK = 64 << 10, 16 << 20


class BucketPath:
    """A `Location` in a bucket. It shares its remembered listings with the paths that are made from it.

    `top` is the key of the path that the user gave. The folders above it are not listed unasked, since they may be
    huge, or closed to the user's credentials.
    """

    __slots__ = ("_top", "bucket", "key", "listings", "read_ahead")

    def __init__(self, listings: Listings, key: str, top: str | None = None) -> None:
        self.listings, self.bucket, self.key = listings, listings.bucket, posixpath.normpath(f"/{key}").lstrip("/")
        self._top = self.key if top is None else top
        self.read_ahead: ReadAhead | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return BucketPath, (self.listings, self.key, self._top)

    def __str__(self) -> str:
        return self.bucket.url(self.key)

    def __repr__(self) -> str:
        return f"BucketPath({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BucketPath) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __truediv__(self, name: str) -> "BucketPath":
        return BucketPath(self.listings, f"{self.key}/{name}", self._top)

    @property
    def parent(self) -> "BucketPath":
        return BucketPath(self.listings, self.key.rpartition("/")[0], self._top)

    @property
    def parts(self) -> tuple[str, ...]:
        return self.bucket.name, *filter(None, self.key.split("/"))

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2] or self.bucket.name

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    def exists(self) -> bool:
        return self.is_dir() or self.stat() is not None

    def is_dir(self) -> bool:
        if FORBIDDEN_IN_NAMES.search(self.key):
            return False
        if self._may_list_parent():
            return self.name in self.parent.listing().folders
        return any(self.listing()) or not self.key

    def stat(self) -> Stat | None:
        """Describe the object. None if there is none."""
        if FORBIDDEN_IN_NAMES.search(self.key):
            return None
        return self.parent.listing().files.get(self.name) if self._may_list_parent() else self.bucket.head(self.key)

    def listing(self) -> Folder:
        """List the folder, or recall its listing."""
        return self.listings.folder(self.key, self._may_list_parent())

    def size(self) -> int:
        """Return the object's size. Raises FileNotFoundError if there is none."""
        stat = self.stat()
        if stat is None:
            raise FileNotFoundError(errno.ENOENT, "No such object", str(self))
        return stat.size

    def read_bytes(self) -> bytes:
        if self.read_ahead:
            content, size = self.read_ahead.get(Span(self.key, 0, self.size()))
            if len(content) == size:
                return bytes(content)
        return bytes(self.bucket.get(self.key)[0])

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        return io.BufferedReader(ObjectReader(self.bucket, self.key, self.size()))

    def _may_list_parent(self) -> bool:
        parent = self.key.rpartition("/")[0]
        is_above_top = parent != self._top and (not parent or self._top.startswith(f"{parent}/"))
        return bool(self.key) and not is_above_top


class ObjectReader(io.RawIOBase):
    """An object as a file that fetches only the parts that are read."""

    def __init__(self, bucket: Bucket, key: str, size: int) -> None:
        self._bucket, self._key, self._size = bucket, key, size
        self._place = self._block_start = 0
        self._block = memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        place = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._place, io.SEEK_END: self._size}[whence]
        if place < 0:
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
