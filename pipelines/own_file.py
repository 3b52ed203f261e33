"""The one file that `preview` or `report` writes."""

import secrets
from collections.abc import Sequence
from pathlib import Path

from gtpipe.errors import ArgumentError, DestinationExistsError
from gtpipe.perception.formats.files import storage_errors
from gtpipe.perception.locations import as_location
from gtpipe.perception.sources import PathLike
from gtpipe.perception.store.files import unwritable

_SIGNED_WITHIN = 256


class OwnFile:
    """A file to write. Without `overwrite`, it replaces only one that has the signature near its start."""

    def __init__(self, out: PathLike, what: str, suffixes: Sequence[str], signature: bytes, overwrite: bool) -> None:
        self._path = path = as_location(out, "out")
        if path.suffix.casefold() not in suffixes:
            raise ArgumentError(f"{path}: the name of a {what} must end in {suffixes[0]}.")
        with storage_errors(path):
            if path.exists() and not overwrite:
                with path.open("rb") as file:
                    start = file.read(_SIGNED_WITHIN)
                if signature not in start:
                    raise DestinationExistsError(
                        f"{path} exists, and is no {what}. Choose another name, or add --overwrite."
                    )

    def write(self, content: bytes) -> Path | str:
        """Whole, or not at all."""
        if not isinstance(self._path, Path):
            self._path.bucket.put(self._path.key, content)
            return str(self._path)
        draft = self._path.with_name(f".gtpipe-{secrets.token_hex(4)}.tmp")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            try:
                draft.write_bytes(content)
                return draft.replace(self._path)
            finally:
                draft.unlink(missing_ok=True)
        except OSError as error:
            raise unwritable(self._path, error) from error
