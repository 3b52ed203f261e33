"""The formats of `--to`. Importing a module here adds its exporters to `EXPORTERS`."""

import importlib
import pkgutil

from gtpipe.perception.exporters.common.exporter import EXPORTERS

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["EXPORTERS"]
