"""File names for a SOLO export that stay distinct where the file system ignores letter case."""

import posixpath
import unicodedata
from collections.abc import Iterable

import pyarrow as pa

from gtpipe.perception.exporters.common.exporter import short_hash


def folded(name: str) -> str:
    """Equal for names that Windows or macOS takes for the same."""
    return unicodedata.normalize("NFC", name).casefold()


def twin_sensors(keys: Iterable[pa.Table]) -> set[str]:
    """The sensors whose files need a mark. Of those whose names fold alike, the most lower-case one needs none."""
    sensors = {sensor for table in keys for sensor in table["sensor"].unique().to_pylist()}
    return sensors - set({folded(sensor): sensor for sensor in sorted(sensors)}.values())


def marked(name: str, cause: str) -> str:
    """A file name with a short hash of `cause` before its suffix."""
    stem, suffix = posixpath.splitext(name)
    return f"{stem}-{short_hash(cause)}{suffix}"
