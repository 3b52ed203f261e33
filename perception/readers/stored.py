"""The reader of gtpipe's own datasets."""

from gtpipe.perception.io.locations import is_folder
from gtpipe.perception.model.captures import Source
from gtpipe.perception.model.location import Location
from gtpipe.perception.readers.base import Reader, ReadOptions
from gtpipe.perception.store import StoreSource, is_store, names


class DatasetReader(Reader):
    """A dataset that gtpipe wrote."""

    looks_for = "a gtpipe dataset (manifest/*.json)"

    def find(self, path: Location) -> list[Location]:
        return [path] if is_folder(path / names.MANIFESTS) and is_store(path) else []

    def open(self, path: Location, options: ReadOptions) -> Source:
        return StoreSource(path, rescues=options.skip_damaged)
