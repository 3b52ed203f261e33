"""The name that a capture's files share."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from gtpipe.perception.exporters.common.exporter import short_hash
from gtpipe.perception.model.schema import KEYS
from gtpipe.perception.views.scenes import run_digest

# Lists of names are split at spaces, and some trainers cannot open a path that is not ASCII.
_NOT_PLAIN = re.compile(r"[^A-Za-z0-9_-]+")
_LONGEST_PART = 40


class Stems:
    """A stem is the key and a hash. That tells apart runs of one name, and names that differ only in case."""

    def __init__(self, provenance: Sequence[Mapping[str, Any]]) -> None:
        self._provenance = provenance
        self._digests: dict[str, str] = {}

    def of(self, key: Mapping[str, Any]) -> str:
        """`key` has the values of all the key columns."""
        run, sequence, step, sensor = (key[name] for name in KEYS)
        if run not in self._digests:
            self._digests[run] = run_digest(self._provenance, run) or ""
        further = (str(value) for name, value in key.items() if name not in KEYS)
        parts = _plain(run), f"{sequence:06}", f"{step:03}", _plain(sensor), *further
        return "-".join([*filter(None, parts), short_hash(self._digests[run], run, sensor)])


def _plain(text: str) -> str:
    return _NOT_PLAIN.sub("_", text)[:_LONGEST_PART]
