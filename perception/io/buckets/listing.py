"""What is in a bucket's folders, remembered so that a question about a file costs no request of its own."""

import os
import secrets
import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

from gtpipe.perception.io.buckets.bucket import Bucket
from gtpipe.perception.io.buckets.requests import Entry

# At about 250 bytes each. A folder counts for no more than a share of that: frames use a legacy run's few huge
# folders by turns, and none of those may push out another.
_MOST_NAMES = 400_000
_MOST_WEIGHT = _MOST_NAMES // 16


class Folder(NamedTuple):
    files: dict[str, Entry]
    folders: set[str]

    @property
    def weight(self) -> int:
        return min(len(self.files) + len(self.folders) + 2, _MOST_WEIGHT)


class Memory:
    """A bucket, and the folders last listed in it. It starts empty in another process.

    All its copies in one process are one object. Otherwise each of a farm's thousands of runs would come back from
    its worker with connections and a budget of its own.
    """

    def __init__(self, bucket: Bucket, token: str | None = None) -> None:
        self.bucket, self._token = bucket, token or secrets.token_hex(8)
        self._reset()
        _memories[self._token] = self

    def __reduce__(self) -> tuple[object, tuple[Bucket, str]]:
        return _memory, (self.bucket, self._token)

    def known(self, key: str) -> Folder | None:
        if self._process != os.getpid():
            self._reset()
        with self._lock:
            if key in self._folders:
                self._folders.move_to_end(key)
            return self._folders.get(key)

    def keep(self, key: str, folder: Folder) -> Folder:
        with self._lock:
            if self._folders.setdefault(key, folder) is folder:
                self._weight += folder.weight
            while self._weight > _MOST_NAMES:
                self._weight -= self._folders.popitem(last=False)[1].weight
        return folder

    def _reset(self) -> None:
        self._lock, self.asking = threading.Lock(), threading.Lock()
        self._folders: OrderedDict[str, Folder] = OrderedDict()
        self._weight, self._process = 0, os.getpid()


_memories: weakref.WeakValueDictionary[str, Memory] = weakref.WeakValueDictionary()


def _memory(bucket: Bucket, token: str) -> Memory:
    return _memories.get(token) or Memory(bucket, token)


class Listing:
    """For the paths that come from one that a user gave, `top`."""

    def __init__(self, memory: Memory, top: str) -> None:
        self.memory, self.bucket, self._top = memory, memory.bucket, top
        self.habits: dict[Hashable, bool] = {}

    def __reduce__(self) -> tuple[type["Listing"], tuple[Memory, str]]:
        return Listing, (self.memory, self._top)

    def file(self, key: str) -> Entry | None:
        parent, _, name = key.rpartition("/")
        if self._is_above_top(parent) or not key:
            return self.bucket.head(key) if key else None
        return self.folder(parent).files.get(name)

    def is_folder(self, key: str) -> bool:
        parent, _, name = key.rpartition("/")
        if self._is_above_top(parent) or not key:
            return any(self.folder(key)) or not key
        return name in self.folder(parent).folders

    def folder(self, key: str) -> Folder:
        memory = self.memory
        if (known := memory.known(key)) is None:
            # One at a time, since the answer often holds what the other threads are about to ask.
            with memory.asking:
                known = (
                    memory.known(key)
                    or self._with_neighbours(key)
                    or memory.keep(key, Folder(*self.bucket.folder(key)))
                )
        return known

    def _is_above_top(self, key: str) -> bool:
        """Such a folder may be huge, or closed to the user's key."""
        return key != self._top and f"{self._top}/".startswith(f"{key}/" if key else "")

    def _with_neighbours(self, key: str) -> Folder | None:
        """A run may have a folder for each frame, and one page of keys covers more than a hundred of those."""
        parent, _, name = key.rpartition("/")
        if not key or self._is_above_top(parent) or not self.bucket.lists_from_anywhere:
            return None
        page, is_last = self.bucket.page(parent, after=key)
        found: dict[str, Folder] = {}
        for path, entry in page.items():
            if len(parts := path.split("/", 2)) > 1:
                folder = found.setdefault(parts[0], Folder({}, set()))
                if len(parts) == 2:
                    folder.files[parts[1]] = entry
                else:
                    folder.folders.add(parts[1])
        if found and not is_last:
            found.popitem()  # the next page may have more of it
        for other, folder in found.items():
            self.memory.keep(f"{parent}/{other}".removeprefix("/"), folder)
        return found.get(name)
