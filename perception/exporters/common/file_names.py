"""Names for an export's files that are valid on every system, and distinct even where letter case is ignored."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import xxhash

from gtpipe.perception.model.provenance import Provenance
from gtpipe.perception.model.schema import KEYS
from gtpipe.perception.store.names import WINDOWS_DEVICE
from gtpipe.perception.views.scenes import run_digests

# What some system refuses in a name, or takes for more than a name.
_UNSAFE = re.compile(rf'[\x00-\x1f\x7f<>:"/\\|?*\ud800-\udfff]|[. ]\Z|\A[. ]|\A{WINDOWS_DEVICE.pattern}')
_MAX_NAME_BYTES = 255
_MAX_PART_BYTES = 64
# Lists of names are split at spaces, and some trainers cannot open a path that is not ASCII.
_NOT_PLAIN = re.compile(r"[^A-Za-z0-9_-]+")
_LONGEST_PLAIN_PART = 40


class CaptureNames:
    """Gives the stem that a capture's files share: its key, and a hash that tells apart runs of one name."""

    def __init__(self, provenance: Provenance) -> None:
        self._digests = run_digests(provenance)

    def of(self, key: Mapping[str, Any]) -> str:
        """The stem for the values of all the key columns."""
        run, sequence, step, sensor = (key[name] for name in KEYS)
        further = (str(value) for name, value in key.items() if name not in KEYS)
        parts = _plain(run), f"{sequence:06}", f"{step:03}", _plain(sensor), *further
        return self._joined(parts, run, sensor)

    def of_sequence(self, run: str, sequence: int, sensor: str = "") -> str:
        """The name for a sequence, or for one camera's part of it."""
        return self._joined([_plain(run), f"{sequence:06}", _plain(sensor)], run, sensor)

    def of_run(self, run: str) -> str:
        return self._joined([_plain(run)], run, "")

    def _joined(self, parts: Iterable[str], run: str, sensor: str) -> str:
        return "-".join([*filter(None, parts), short_hash(self._digests.get(run, ""), run, sensor)])


def is_safe_path(path: str) -> bool:
    """Whether a path with `/` stays inside its folder, and can be made on every system."""
    return all(name and not _UNSAFE.search(name) and len(name.encode()) <= _MAX_NAME_BYTES for name in path.split("/"))


def name_part(text: str) -> str:
    """Any string as a short part of a file name. Different strings give different parts."""
    if is_safe_path(text) and "/" not in text and len(text.encode()) <= _MAX_PART_BYTES:
        return text
    readable = re.sub(r"[^A-Za-z0-9]+", "_", text)[: _MAX_PART_BYTES // 2]
    return f"{readable}-{xxhash.xxh3_64_hexdigest(text.encode(errors='surrogatepass'))}"


def short_hash(*texts: str) -> str:
    """Eight characters that tell apart what a file name cannot show."""
    return xxhash.xxh3_64_hexdigest("\0".join(texts).encode(errors="surrogatepass"))[:8]


def _plain(text: str) -> str:
    return _NOT_PLAIN.sub("_", text)[:_LONGEST_PLAIN_PART]
