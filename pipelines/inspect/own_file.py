"""The one file that `preview` or `report` writes."""

import contextlib
import secrets
from collections.abc import Iterable, Sequence
from pathlib import Path

from gtpipe.errors import ArgumentError, DestinationExistsError
from gtpipe.perception.io.locations import Location, absolute, as_location, is_file, lies_within
from gtpipe.perception.io.source_files import storage_errors
from gtpipe.perception.readers.registry import PathLike
from gtpipe.perception.store.files import unwritable
from gtpipe.perception.store.permissions import copy_mode, copy_owner

_SIGNED_WITHIN = 256


class OwnFile:
    """A file to write. Without `overwrite`, it replaces only one that has the signature near its start."""

    def __init__(self, out: PathLike, what: str, suffixes: Sequence[str], signature: bytes, overwrite: bool) -> None:
        self._path = path = as_location(out, "out")
        if path.suffix.casefold() not in suffixes:
            raise ArgumentError(f"{path}: the name of a {what} must end in {suffixes[0]}.")
        self._replaces_another_file = False
        with storage_errors(path):
            if path.exists():
                with path.open("rb") as file:
                    self._replaces_another_file = signature not in file.read(_SIGNED_WITHIN)
        if self._replaces_another_file and not overwrite:
            raise DestinationExistsError(f"{path} exists, and is no {what}. Choose another name, or add --overwrite.")

    def check_not_in(self, sources: Iterable[Location]) -> None:
        """Raise if it would replace a file of one of these sources, which `overwrite` does not allow."""
        if not self._replaces_another_file:
            return
        path = absolute(self._path)
        # The file, or a folder above it, may be a link that leads out of the source.
        places = [path, *path.parents] if isinstance(path, Path) else [path]
        for source in sources:
            if any(lies_within(place, source) for place in places):
                raise DestinationExistsError(f"{self._path} is a file of the source, {source}. Choose another name.")

    def write(self, content: bytes) -> Path | str:
        """Whole, or not at all."""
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
