"""The folder that a writer works in: who may write there, the commit, and tidying up.

Every writer's files have fresh names, and only the writer whose manifest wins removes files of others. So
two writers at once cannot harm each other's work, and the old dataset is whole until the new one is.
"""

import contextlib
import os
import secrets
from collections.abc import Collection, Iterable
from pathlib import Path

from gtpipe.errors import DataError, DestinationExistsError
from gtpipe.perception.store import names
from gtpipe.perception.store.files import Files
from gtpipe.perception.store.manifest import is_unfinished, load_manifest


class Destination:
    """A claim on a folder, made by `begin` and ended by `commit` or `abandon`."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        manifests = names.manifest_numbers(_replaceable_files(Files(path), overwrite))
        # Waiting for the disk is slow, and a power cut can lose only what is being replaced.
        self.files = Files(path, durable=bool(manifests))
        self._number = max(manifests, default=0) + 1
        self._writer = secrets.token_hex(5)
        self._manifest: bytes | None = None
        self._new_folders: list[Path] = []

    def begin(self) -> None:
        """Mark the folder as gtpipe's, so that a run that is killed can be run again."""
        root = self.files.root
        with contextlib.suppress(OSError):  # creating the marker gives the better message
            self._new_folders = [folder for folder in (root, *root.parents) if not folder.exists()]
        self.files.create(names.marker_file(self._writer)).finish()

    def new_shard_name(self, number: int) -> str:
        """A name that is this writer's and this attempt's alone."""
        return f"{number:06}-{self._writer}{secrets.token_hex(3)}"

    def commit(self, manifest: bytes, needed: Collection[str]) -> None:
        """Publish the manifest, then remove every file of gtpipe's that it does not need."""
        # Listed first: a writer that starts once the manifest is out must not lose its files.
        present = {name for name in self.files.list() if names.WRITTEN_BY_GTPIPE.fullmatch(name)}
        # The number alone is not enough, since two later writers may have used and freed it.
        if max(names.manifest_numbers(present), default=0) >= self._number:
            raise self._lost_race()
        if missing := set(needed) - present:
            raise DataError(
                f"{self.files.root / min(missing)} was removed while the dataset was being written. "
                "Run the command again."
            )
        self._manifest = manifest
        if not self.files.publish(names.manifest_file(self._number), manifest):
            raise self._lost_race()
        # Old manifests go first, so that none is ever left without its files.
        self._remove(sorted(present - set(needed), key=lambda name: not name.startswith(names.MANIFESTS)))

    def abandon(self) -> None:
        """Remove what this writer made, unless its manifest is out."""
        if self._is_published():
            return
        # The marker sorts last, so that the folder is known as unfinished for as long as anything is left.
        self._remove(sorted(name for name in self.files.list() if f"-{self._writer}" in name))
        with contextlib.suppress(OSError):
            for folder in self._new_folders:
                folder.rmdir()

    def _remove(self, files: Iterable[str]) -> None:
        for name in files:
            self.files.delete(name)
        for folder in names.FOLDERS:
            self.files.prune(folder)

    def _is_published(self) -> bool:
        # Read back rather than remembered: an interrupt can come between publishing and taking note of it.
        try:
            return bool(self._manifest) and self.files.read(names.manifest_file(self._number)) == self._manifest
        except DataError:
            return False

    def _lost_race(self) -> DestinationExistsError:
        return DestinationExistsError(
            f"Another run finished writing {self.files.root} first, so this one's output was dropped. "
            "Choose another destination, or run again with --overwrite."
        )


def _replaceable_files(files: Files, overwrite: bool) -> list[str]:
    """The files that are there. Raises unless they may be replaced."""
    if os.path.lexists(files.root) and not files.root.is_dir():
        raise DestinationExistsError(f"{files.root} exists and is not a folder. Choose another destination.")
    present = []
    for name in files.list():
        if names.WRITTEN_BY_GTPIPE.fullmatch(name):
            present.append(name)
        elif not names.LITTER.fullmatch(name):
            raise _foreign(files, name)
    manifests = [name for name in present if names.MANIFEST.fullmatch(name)]
    is_finished = any(map(files.read, manifests)) or not is_unfinished(files)
    if present and is_finished and not overwrite:
        raise DestinationExistsError(
            f"{files.root} already holds a dataset. Pass --overwrite to replace it, or choose another destination."
        )
    if present and present == manifests:
        # Unlike the other names, this one could be another program's.
        try:
            load_manifest(files)
        except DataError:
            raise _foreign(files, present[0]) from None
    return present


def _foreign(files: Files, name: str) -> DestinationExistsError:
    return DestinationExistsError(
        f"{files.root} holds {name}, which gtpipe did not write, and --overwrite replaces only what it did. "
        "Choose another destination, or empty this one yourself."
    )
