"""gtpipe's own dataset format, which `docs/reference/format.md` describes."""

from gtpipe.perception.store.manifest import FORMAT_VERSION, Layout
from gtpipe.perception.store.source import StoreSource, is_store
from gtpipe.perception.store.writer import StoreWriter

__all__ = ["FORMAT_VERSION", "Layout", "StoreSource", "StoreWriter", "is_store"]
