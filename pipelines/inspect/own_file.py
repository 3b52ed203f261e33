"""The one file that `preview` or `report` writes."""

from collections.abc import Sequence
from pathlib import Path

from gtpipe.errors import ArgumentError, DestinationExistsError
from gtpipe.perception.io.locations import PathLike, as_location, for_users, storage_at
from gtpipe.perception.io.source_files import storage_errors

_SIGNED_WITHIN = 256


class OwnFile:
    """A file to write. It replaces only a file that has the signature near its start, so never one of a user's."""

    def __init__(self, out: PathLike, what: str, suffixes: Sequence[str], signature: bytes) -> None:
        self._path, self._what, self._signature = as_location(out, "out"), what, signature
        if self._path.suffix.casefold() not in suffixes:
            raise ArgumentError(f"{self._path}: the name of a {what} must end in {suffixes[0]}.")
        self._check_replaceable()

    def write(self, content: bytes) -> Path | str:
        """Write the file, whole or not at all, and return its path or URL."""
        self._check_replaceable()
        storage_at(self._path.parent).replace(self._path.name, content)
        return for_users(self._path)

    def _check_replaceable(self) -> None:
        path = as_location(self._path, "out")  # anew, since a bucket's path remembers listings
        with storage_errors(path):
            if not path.exists():
                return
            with path.open("rb") as file:
                start = file.read(_SIGNED_WITHIN)
        if self._signature not in start:
            raise DestinationExistsError(
                f"{path} exists, and is no {self._what} that gtpipe wrote. Choose another name, or delete it."
            )
