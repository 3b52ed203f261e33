"""What a dataset's files are called. No text of a user's reaches a path unchanged unless it is safe."""

import re
import secrets
from collections.abc import Iterable

MANIFESTS, CAPTURES, TENSORS = "manifest/", "captures/", "tensors/"
LOCK = "unfinished.gtpipe"
EXPORT_LIST = ".gtpipe-export"
"""In a folder of another format: each file that gtpipe wrote, with its size and checksum, as a line of JSON."""
STAGE, EXPORT_COMMITS = ".gtpipe-unfinished/", ".gtpipe-commits/"
"""In a bucket's export: its files until they are put in place, and which writer's those are."""

SHARD = re.compile(r"[0-9]{6,}-[0-9a-f]{16}")
STORED_NAME = re.compile(r"[a-z0-9][a-z0-9_]{0,63}(-[0-9]+)?")
MANIFEST = re.compile(r"manifest/([0-9]{8})\.json")
JOURNAL = re.compile(r"unfinished-[0-9]{6,}\.gtpipe")
WRITER = re.compile(r"unfinished-by-[0-9a-f]{8}\.gtpipe")
MARKER = re.compile(rf"{re.escape(LOCK)}|{JOURNAL.pattern}|{WRITER.pattern}")
EXPORT_COMMIT = re.compile(rf"{re.escape(EXPORT_COMMITS)}([0-9]{{8}})\.json")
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


def export_commit_file(number: int) -> str:
    return f"{EXPORT_COMMITS}{number:08}.json"


def commit_numbers(files: Iterable[str]) -> list[int]:
    """Those of the manifests and of the commits of exports among `files`, which are counted together."""
    return [int(match[1]) for name in files if (match := MANIFEST.fullmatch(name) or EXPORT_COMMIT.fullmatch(name))]


def new_writer() -> str:
    return secrets.token_hex(4)


def writer_file(writer: str) -> str:
    return f"unfinished-by-{writer}.gtpipe"


def new_shard(number: int, writer: str) -> str:
    """A name that is one attempt's alone, and that says for which writer it was made."""
    return f"{number:06}-{writer}{secrets.token_hex(4)}"


def writer_of(shard: str) -> str:
    return shard[-16:-8]


def shard_of(file: str) -> str | None:
    match = _OF_A_SHARD.fullmatch(file)
    return match and (match["rows"] or match["cells"] or match["staged"])


def journal_file(shard_number: int) -> str:
    return f"unfinished-{shard_number:06}.gtpipe"


def captures_file(shard: str) -> str:
    return f"{CAPTURES}{shard}.parquet"


def tensor_file(stored_name: str, shard: str) -> str:
    return f"{TENSORS}{stored_name}/{shard}.arrow"
