"""What a dataset's files are called. No text of a user's reaches a path unchanged unless it is safe."""

import re
from collections.abc import Iterable

MANIFESTS, CAPTURES, TENSORS = "manifest/", "captures/", "tensors/"
LOCK = "unfinished.gtpipe"
EXPORT_LIST = ".gtpipe-export"
"""In a folder of another format: the name of each file that gtpipe wrote, as a line of JSON."""

SHARD = re.compile(r"[0-9]{6,}-[0-9a-f]{16}")
STORED_NAME = re.compile(r"[a-z0-9][a-z0-9_]{0,63}(-[0-9]+)?")
MANIFEST = re.compile(r"manifest/([0-9]{8})\.json")
JOURNAL = re.compile(r"unfinished-[0-9]{6,}\.gtpipe")
MARKER = re.compile(rf"{re.escape(LOCK)}|{JOURNAL.pattern}")
WRITTEN_BY_GTPIPE = re.compile(
    rf"{MARKER.pattern}|{MANIFEST.pattern}(\.[0-9a-f]{{8}}\.tmp)?"
    rf"|captures/{SHARD.pattern}\.parquet|tensors/{STORED_NAME.pattern}/{SHARD.pattern}\.arrow"
)
# File managers leave these in any folder that they show, and Ultralytics its cache beside the labels.
LITTER = re.compile(r"(.*/)?(\.DS_Store|\._[^/]*|Thumbs\.db|desktop\.ini)|labels/[^/]*\.cache")

_WINDOWS_DEVICE = re.compile(r"con|prn|aux|nul|com[0-9]|lpt[0-9]")


def stored_names(columns: Iterable[str]) -> dict[str, str]:
    """For each column, a name that is safe and distinct as a folder and as a Parquet field on any system."""
    stored = {}
    for position, name in enumerate(columns):
        slug = re.sub(r"[^a-z0-9_]+", "_", name.lower()).lstrip("_")[:64] or "column"
        # A name that is kept has no hyphen, so it cannot meet a numbered one.
        stored[name] = name if slug == name and not _WINDOWS_DEVICE.fullmatch(name) else f"{slug}-{position}"
    return stored


def index_field(stored_name: str) -> str:
    """The Parquet field that locates a tensor column's cells. No stored name starts with an underscore."""
    return f"_{stored_name}"


def manifest_file(number: int) -> str:
    return f"{MANIFESTS}{number:08}.json"


def manifest_numbers(files: Iterable[str]) -> list[int]:
    """The numbers of the manifests among `files`, newest first."""
    return sorted((int(match[1]) for name in files if (match := MANIFEST.fullmatch(name))), reverse=True)


def journal_file(shard_number: int) -> str:
    return f"unfinished-{shard_number:06}.gtpipe"


def captures_file(shard: str) -> str:
    return f"{CAPTURES}{shard}.parquet"


def tensor_file(stored_name: str, shard: str) -> str:
    return f"{TENSORS}{stored_name}/{shard}.arrow"
