"""Every op, declared once, by family. Importing a family adds its ops to `OPS`."""

from gtpipe.sentis.ops import elementwise, movement, pooling, statistics  # noqa: F401
from gtpipe.sentis.ops.declaration import OPS

__all__ = ["OPS"]
