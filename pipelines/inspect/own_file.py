"""The one file that `preview` or `report` writes."""

from collections.abc import Sequence
from pathlib import Path

from gtpipe._arguments import coerce
from gtpipe.errors import ArgumentError, DestinationExistsError
from gtpipe.perception.io import locations
from gtpipe.perception.io.source_files import storage_errors
from gtpipe.perception.model.location import Location
from gtpipe.perception.readers.base import Scope
from gtpipe.perception.readers.registry import readers

_SIGNED_WITHIN = 256
_FORMATS = {"preview": ([".png"], b"Software\0gtpipe"), "report": ([".html", ".htm"], b'"generator" content="gtpipe"')}
"""The suffixes of each kind of file, and the signature near its start."""


class OwnFile:
    """A file to write, which may replace one that gtpipe signed.

    With `overwrite` it replaces another too, unless that lies in one of the `sources`, or in any run or dataset.
    """

    def __init__(self, out: locations.PathLike, what: str, overwrite: bool, sources: Sequence[Location]) -> None:
        self._path, self._what, self._sources = locations.as_location(out, "out"), what, sources
        self._overwrite = coerce("overwrite", overwrite, bool)
        suffixes, self._signature = _FORMATS[what]
        if self._path.suffix.casefold() not in suffixes:
            raise ArgumentError(f"{self._path}: the name of a {what} must end in {suffixes[0]}.")
        self._check_replaceable()

    def write(self, content: bytes) -> Path | str:
        """Write the file, whole or not at all, and return its path or URL."""
        self._check_replaceable()
        locations.storage_at(self._path.parent).replace(self._path.name, content)
        return locations.for_users(self._path)

    def _check_replaceable(self) -> None:
        path = locations.as_location(self._path, "out")  # anew, since a bucket's path remembers listings
        with storage_errors(path):
            if not path.exists():
                return
            with path.open("rb") as file:
                if self._signature in file.read(_SIGNED_WITHIN):
                    return
            refusal = f"{path} exists, and is no {self._what} that gtpipe wrote. Choose another name"
            if not self._overwrite:
                raise DestinationExistsError(f"{refusal}, or add `overwrite=True`.")
            # A link may lead into a run, or out of one.
            for place in (locations.absolute(path), locations.real(path)):
                folders = place.parent, place.parent.parent, place.parent.parent.parent
                owners = [each for each in self._sources if any(locations.lies_within(at, each) for at in folders)]
                if owner := next(iter(owners or filter(_is_run_or_dataset, folders)), None):
                    raise DestinationExistsError(
                        f"{refusal}: `overwrite=True` replaces no file of the data in {owner}."
                    )


def _is_run_or_dataset(folder: Location) -> bool:
    """Loose files and photos do not count, since any folder may hold some."""
    owning = (each for each in readers() if each.scope in (Scope.FOLDER, Scope.SHARED))
    return locations.may_enter(folder) and any(each.find(folder) for each in owning)
