"""The table from ONNX operator to `Ops`. Each module here is a family, and importing it adds to `OPERATORS`."""

import importlib
import pkgutil

from gtpipe.sentis.models.operators.declaration import OPERATORS

__all__ = ["OPERATORS"]

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
