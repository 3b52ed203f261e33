"""Files in the kernel cache, which several processes may be filling at once."""

import os
import threading
from pathlib import Path

import xxhash

from gtpipe._jit import cache_dir


def cached_path(key: str, suffix: str) -> Path:
    """Return the cache file for `key`, which holds all that the content depends on. Its stem can name a module."""
    return cache_dir() / f"gtpipe_kernel_{xxhash.xxh3_128_hexdigest(key.encode())}{suffix}"


def write_atomically(path: Path, content: bytes) -> None:
    """Write a file so that no reader sees a part of it."""
    unfinished = path.with_suffix(f".{os.getpid()}.{threading.get_ident()}.tmp")
    unfinished.write_bytes(content)
    unfinished.replace(path)
