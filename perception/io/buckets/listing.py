"""What is in a bucket's folders, remembered so that a question about a file costs no request of its own."""

import os
import secrets
import threading
import weakref
from collections.abc import Hashable
from typing import NamedTuple

from gtpipe.perception.io.buckets.bucket import Bucket
from gtpipe.perception.io.cache import ByteCache
from gtpipe.perception.io.storage import Stat

_CACHE_BYTES = 100_000_000
_BYTES_A_NAME = 250


class Folder(NamedTuple):
    """The listing of one folder."""

    files: dict[str, Stat]
    folders: set[str]

    @property
    def nbytes(self) -> int:
        """Its weight in the cache. The cap keeps a legacy run's few huge folders from pushing out one another."""
        return min((len(self.files) + len(self.folders) + 2) * _BYTES_A_NAME, _CACHE_BYTES // 16)


class Listings:
    """A bucket, and the folders last listed in it. It starts empty in another process.

    All its unpickled copies in one process are one object. Otherwise each of thousands of merged runs would come
    with connections and a cache of its own.
    """

    def __init__(self, bucket: Bucket, token: str | None = None) -> None:
        self.bucket, self._token = bucket, token or secrets.token_hex(8)
        self.groups_in_use: set[Hashable] = set()
        """See `ReadAhead`."""
        self._cache = ByteCache(_CACHE_BYTES)
        self._locks: dict[int, threading.Lock] = {}  # by process, since a fork may leave one held
        _by_token[self._token] = self

    def __reduce__(self) -> tuple[object, tuple[Bucket, str]]:
        return _unpickled, (self.bucket, self._token)

    def folder(self, key: str, may_list_parent: bool) -> Folder:
        """List a folder, or recall its listing."""
        folder: Folder | None = self._cache.find(key)
        if folder is not None:
            return folder
        # One thread at a time, since the answer often holds what the others are about to ask.
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            folder = self._cache.find(key)
            if folder is None and may_list_parent and self.bucket.lists_from_anywhere:
                folder = self._with_neighbours(key)
            return folder or self._cache.put(key, Folder(*self.bucket.folder(key)))

    def _with_neighbours(self, key: str) -> Folder | None:
        """List a folder and those after it. A run may have one for each frame, and a page covers over a hundred."""
        parent, _, name = key.rpartition("/")
        page, is_last = self.bucket.page(parent, after=key)
        found: dict[str, Folder] = {}
        for path, stat in page.items():
            parts = path.split("/", 2)
            if len(parts) > 1:
                folder = found.setdefault(parts[0], Folder({}, set()))
                if len(parts) == 2:
                    folder.files[parts[1]] = stat
                else:
                    folder.folders.add(parts[1])
        if found and not is_last:
            found.popitem()  # the next page may have more of it
        for other, folder in found.items():
            self._cache.put(f"{parent}/{other}".removeprefix("/"), folder)
        return found.get(name)


_by_token: weakref.WeakValueDictionary[str, Listings] = weakref.WeakValueDictionary()


def _unpickled(bucket: Bucket, token: str) -> Listings:
    return _by_token.get(token) or Listings(bucket, token)
