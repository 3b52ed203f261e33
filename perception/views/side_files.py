"""The `files` column: the files that custom annotations, metrics and sensors name, as one ZIP archive a capture."""

import contextlib
import io
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gtpipe.errors import DataError
from gtpipe.perception.io.json_fields import JsonObject
from gtpipe.perception.io.limits import MAX_TENSOR_BYTES
from gtpipe.perception.io.locations import size_of
from gtpipe.perception.io.source_files import Damage, reading
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.location import Location

_ZIP_OVERHEAD = 1024


def naming_files(record: Any) -> Iterator[JsonObject]:
    """Yield the JSON objects that name a file, in a record and all that it holds."""
    waiting = [record]
    while waiting:
        value = waiting.pop()
        if type(value) is dict and type(value.get("filename")) is str and value["filename"]:
            yield value
        children = value.values() if type(value) is dict else value
        waiting += [child for child in children if type(child) is dict or type(child) is list]


def member_name(sequence: int, filename: str) -> str:
    """Return the name in the archive of a file that a record of that sequence names."""
    return f"sequence.{sequence}/" + filename.replace("\\", "/").encode(errors="replace").decode()


def archive(paths: Mapping[str, Location]) -> Array:
    """Return a ZIP archive of these files under these names. Its bytes depend on nothing else."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as members:
        for name, path in paths.items():
            with reading(path):
                if content.tell() + size_of(path) + _ZIP_OVERHEAD > MAX_TENSOR_BYTES:
                    raise Damage(f"with it, one capture's files exceed the limit of {MAX_TENSOR_BYTES:,} bytes")
                member = zipfile.ZipInfo(name)
                member.create_system = 0
                members.writestr(member, path.read_bytes())
    return np.frombuffer(content.getbuffer(), np.uint8)


def unpacked(value: Array) -> dict[str, bytes]:
    """Return the content of each file in an `archive`, by name."""
    with (
        contextlib.suppress(zipfile.BadZipFile, ValueError, RuntimeError, EOFError),
        zipfile.ZipFile(io.BytesIO(value.tobytes())) as members,
    ):
        if sum(member.file_size for member in members.infolist()) <= value.nbytes:
            return {name: members.read(name) for name in members.namelist()}
    raise DataError("Its 'files' are not the uncompressed ZIP archive that gtpipe makes. Leave that column out.")
