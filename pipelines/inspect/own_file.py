"""The one file that `preview` or `report` writes."""

import contextlib
import secrets
from collections.abc import Sequence
from pathlib import Path

from gtpipe.errors import ArgumentError, DestinationExistsError
from gtpipe.perception.io.locations import as_location, is_file
from gtpipe.perception.io.source_files import storage_errors
from gtpipe.perception.readers.registry import PathLike
from gtpipe.perception.store.files import unwritable
from gtpipe.perception.store.permissions import copy_mode, copy_owner

_SIGNED_WITHIN = 256


class OwnFile:
    """A file to write. It replaces only a file that has the signature near its start, so never one of a user's."""

    def __init__(
        self, out: PathLike, what: str, suffixes: Sequence[str], signature: bytes, overwrite: bool = False
    ) -> None:
        self._path, self._what, self._signature = as_location(out, "out"), what, signature
        if self._path.suffix.casefold() not in suffixes:
            raise ArgumentError(f"{self._path}: the name of a {what} must end in {suffixes[0]}.")
        self._check_replaceable()

    def check_not_in(self, sources: object) -> None:
        return None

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

    def write(self, content: bytes) -> Path | str:
        """Whole, or not at all."""
        self._check_replaceable()
        if not isinstance(self._path, Path):
            self._path.bucket.put(self._path.key, content)
            return str(self._path)
        draft = self._path.with_name(f".gtpipe-{secrets.token_hex(4)}.tmp")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            try:
                if is_file(self._path):
                    draft.touch(0o600)
                    with contextlib.suppress(PermissionError):  # another user's file becomes this one's
                        copy_owner(self._path, draft)
                draft.write_bytes(content)
                if is_file(self._path):
                    copy_mode(self._path, draft)
                return draft.replace(self._path)
            finally:
                draft.unlink(missing_ok=True)
        except OSError as error:
            raise unwritable(self._path, error) from error
