"""The folder of compiled kernels, which many processes and versions of gtpipe may use at once.

A kernel is one file, named after all that it depends on. It is written whole, and read whole and checked before it is
used. So any file may be lost, damaged or locked at any time, which only costs a compile.
"""

import contextlib
import functools
import os
import re
import time
import uuid
from pathlib import Path

import platformdirs
import xxhash

_DAY = 24 * 3600
_KEPT_UNUSED = 30 * _DAY
# The folder may be a user's own, so nothing else in it is touched. The last part is that of an unfinished file.
_OWN_FILE = re.compile(r"gtpipe-[0-9a-f]{32}\.kernel(\.[0-9a-f]{32})?")
_CHECKSUM_BYTES = 16
_FAILURES = OSError, RuntimeError  # the second is for a user without a home folder


def load(key: str) -> bytes | None:
    """Return what was saved under `key`, or None if it is missing, damaged or cannot be read."""
    try:
        path = _path(key)
        stored = path.read_bytes()
    except _FAILURES:
        return None
    checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    if checksum != _checksum(key, content):
        return None
    with contextlib.suppress(OSError):
        if _age(path) > _DAY:  # a file's time says when it was last used
            os.utime(path)
    return content


def save(key: str, content: bytes) -> None:
    """Store `content` under `key` if the folder takes it. The key holds all that the content depends on."""
    with contextlib.suppress(*_FAILURES):
        path = _path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_unused(path.parent)
        unfinished = path.with_name(f"{path.name}.{uuid.uuid4().hex}")
        try:
            unfinished.write_bytes(_checksum(key, content) + content)
            unfinished.replace(path)  # Windows refuses while another process reads the same kernel
        finally:
            unfinished.unlink(missing_ok=True)


def _path(key: str) -> Path:
    folder = Path(os.environ.get("GTPIPE_CACHE_DIR") or platformdirs.user_cache_dir("gtpipe"))
    return folder / f"gtpipe-{xxhash.xxh3_128_hexdigest(key.encode())}.kernel"


def _checksum(key: str, content: bytes) -> bytes:
    return xxhash.xxh3_128_digest(key.encode() + content)


def _age(path: Path) -> float:
    return time.time() - path.stat().st_mtime


@functools.cache
def _remove_unused(folder: Path) -> None:
    """Delete the kernels that nobody has used for a long time. A process does it once, when it first adds one."""
    for path in folder.glob("gtpipe-*"):
        with contextlib.suppress(OSError):
            if _OWN_FILE.fullmatch(path.name) and _age(path) > _KEPT_UNUSED:
                path.unlink()
