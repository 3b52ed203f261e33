"""What gtpipe's files are called. No string of a user's reaches a path unchanged unless it is safe."""

import os
import re
import secrets
from collections.abc import Iterable, Mapping

import xxhash

MANIFESTS, CAPTURES, TENSORS = "manifest/", "captures/", "tensors/"
LOCK = "unfinished.gtpipe"
EXPORT_LIST = ".gtpipe-export"
"""In a folder of another format: each file that gtpipe wrote, with its size and checksum, as a line of JSON."""
EXPORT_SUMMARY, EXPORT_SOURCES = "export.json", "sources.jsonl"
"""In an export for trainers: its classes, splits and scenes; and the source's key for each image."""
STAGE, EXPORT_COMMITS = ".gtpipe-unfinished/", ".gtpipe-commits/"
"""An export's files until they are put in place; and in a bucket, the commits that say whose files those are."""

SHARD = re.compile(r"[0-9]{6,}-[0-9a-f]{16}")
STORED_NAME = re.compile(r"[a-z0-9][a-z0-9_]{0,63}(-[0-9]+)?")
MANIFEST = re.compile(r"manifest/([0-9]{8})\.json")
JOURNAL = re.compile(r"unfinished-[0-9]{6,}\.gtpipe")
WRITER_MARKER = re.compile(r"unfinished-by-[0-9a-f]{8}\.gtpipe")
MARKER = re.compile(rf"{re.escape(LOCK)}|{JOURNAL.pattern}|{WRITER_MARKER.pattern}")
"""The files that show that a writer has begun and has not ended."""
EXPORT_COMMIT = re.compile(rf"{re.escape(EXPORT_COMMITS)}([0-9]{{8}})\.json")
_COMMIT = re.compile(rf"(?:{MANIFESTS}|{re.escape(EXPORT_COMMITS)})([0-9]{{8}})\.json")
_OF_A_SHARD = re.compile(
    rf"captures/(?P<rows>{SHARD.pattern})\.parquet|tensors/{STORED_NAME.pattern}/(?P<cells>{SHARD.pattern})\.arrow"
    rf"|{re.escape(STAGE)}(?P<staged>{SHARD.pattern})(?:\.jsonl|/.*)"
)
WRITTEN_BY_GTPIPE = re.compile(
    rf"{MARKER.pattern}|{MANIFEST.pattern}(\.[0-9a-f]{{8}}\.tmp)?"
    rf"|{EXPORT_COMMIT.pattern}|{_OF_A_SHARD.pattern}"
)
# File managers leave these in any folder that they show.
LITTER = re.compile(r"(.*/)?(\.DS_Store|\._[^/]*|Thumbs\.db|desktop\.ini)")
# Ultralytics keeps the parsed labels beside them, and with cache="disk" each decoded image beside its file.
LABEL_CACHE = re.compile(r"labels(/[^/]*)?\.cache(\.npy)?")
IMAGE_CACHE = re.compile(r"(images/.*)\.npy")
WINDOWS_DEVICE = re.compile(r"(?i:con|conin\$|conout\$|prn|aux|nul|(?:com|lpt)[0-9¹²³]) *(?:\.|\Z)")
"""Matches at the start of a name that Windows takes for a device, with or without an extension."""

_LONGEST_KEPT_NAME = 64


def stored_names(columns: Iterable[str], kept: Mapping[str, str] = {}) -> dict[str, str]:
    """Give each column a name that is safe and distinct as a folder and as a Parquet field on any system.

    The columns in `kept` have theirs already.
    """
    stored = {}
    first = max((int(name.partition("-")[2] or 0) for name in kept.values()), default=0)
    for position, name in enumerate(columns, first):
        slug = re.sub(r"[^a-z0-9_]+", "_", name.lower()).lstrip("_")[:64] or "column"
        # A name that is kept has no hyphen, so it cannot meet a numbered one.
        stored[name] = name if slug == name and not WINDOWS_DEVICE.match(name) else f"{slug}-{position}"
    return stored | dict(kept)


def index_field(stored_name: str) -> str:
    """Name the Parquet field that locates a tensor column's cells. No stored name starts with an underscore."""
    return f"_{stored_name}"


def manifest_file(number: int) -> str:
    return f"{MANIFESTS}{number:08}.json"


def export_commit_file(number: int) -> str:
    return f"{EXPORT_COMMITS}{number:08}.json"


def latest_commit(files: Iterable[str]) -> int:
    """Find the highest number of a manifest or an export's commit among `files`, or 0. The two share one count."""
    return max((int(match[1]) for match in map(_COMMIT.fullmatch, files) if match), default=0)


def new_writer() -> str:
    """Make the token that tells one writer's files from another's."""
    return secrets.token_hex(4)


def marker_file(writer: str) -> str:
    """Name the file by which a writer shows that it is at work in a bucket."""
    return f"unfinished-by-{writer}.gtpipe"


def new_shard(number: int, writer: str) -> str:
    """Make a name that is one attempt's alone, and that says for which writer it was made."""
    return f"{number:06}-{writer}{secrets.token_hex(4)}"


def writer_of(shard: str) -> str:
    """Find the writer's token in a shard's name."""
    return shard[-16:-8]


def shard_of(file: str) -> str | None:
    """Find the name of the shard that a file belongs to, if any."""
    match = _OF_A_SHARD.fullmatch(file)
    return match and (match["rows"] or match["cells"] or match["staged"])


def exported_name(staged_file: str) -> str:
    """Find the name that a staged file will have in the export."""
    return staged_file.removeprefix(STAGE).partition("/")[2]


def work_folder(destination: str) -> str:
    """Name the folder beside an export's destination that holds its unfinished work."""
    encoded = os.fsencode(destination)
    name = destination if len(encoded) <= _LONGEST_KEPT_NAME else xxhash.xxh3_64_hexdigest(encoded)
    return f".{name}.gtpipe-unfinished"


def journal_file(shard_number: int) -> str:
    return f"unfinished-{shard_number:06}.gtpipe"


def captures_file(shard: str) -> str:
    return f"{CAPTURES}{shard}.parquet"


def tensor_file(stored_name: str, shard: str) -> str:
    return f"{TENSORS}{stored_name}/{shard}.arrow"
