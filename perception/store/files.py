"""TRANSITION: removed once no caller is left."""

from gtpipe.perception.io.disk import DiskStorage as LocalFiles
from gtpipe.perception.io.locations import storage_at
from gtpipe.perception.io.storage import NewFile, StoredFile, unwritable
from gtpipe.perception.io.storage import Storage as Files

__all__ = ["Files", "LocalFiles", "NewFile", "StoredFile", "unwritable"]
Files.at = staticmethod(storage_at)  # type: ignore
Files.path_of = Files.native_path  # type: ignore
LocalFiles.path_of = LocalFiles.native_path  # type: ignore
Files.map = lambda self, file: self.view(file, 0, file.size)  # type: ignore
