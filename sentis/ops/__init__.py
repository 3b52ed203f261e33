"""Every op, declared once. Each module here is a family, and importing it adds its ops to `OPS`."""

import importlib
import pkgutil

from gtpipe.sentis.ops.declaration import OPS

__all__ = ["OPS"]

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
