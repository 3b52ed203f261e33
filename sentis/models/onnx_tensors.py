"""Reading the tensors of an ONNX file, which may lie in other files beside it."""

import math
import os
import sys
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import onnx

from gtpipe.sentis.shape import MAX_RANK
from gtpipe.sentis.storage import HostArray

MAX_WEIGHTS = 1 << 32
"""Numbers in all the tensors of a model: 16 GiB as float32."""

FLOAT_TYPES = {"float32", "float16", "float64"}
NARROW_TYPES = {"int8", "uint8", "int16", "uint16"}
TYPES = {*FLOAT_TYPES, *NARROW_TYPES, "int32", "int64", "bool"}
"""The element types that can be computed with, by NumPy's names."""


class Damage(Exception):
    """What is wrong with a file. The loader adds which file it is."""


def type_name(code: int) -> str:
    """Name one of ONNX's element types, as NumPy does if it can."""
    known = code in onnx.TensorProto.DataType.values()
    name = onnx.TensorProto.DataType.Name(code).lower() if known else f"type {code}"
    return {"float": "float32", "double": "float64"}.get(name, name)


class TensorReader:
    """Reads the tensors of the model at `path`, which is None for one that came from memory."""

    def __init__(self, path: Path | None, tensors: list[Any]) -> None:
        self._path = path
        self.files: set[Path] = set()
        for tensor in tensors:
            if len(tensor.dims) > MAX_RANK or min(tensor.dims, default=0) < 0:
                raise Damage(f"its tensor '{tensor.name}' has the shape {list(tensor.dims)[:20]}, of at most 8 lengths")
        if (total := sum(math.prod(tensor.dims) for tensor in tensors)) > MAX_WEIGHTS:
            raise Damage(f"its tensors have {total:,} numbers, and the limit is {MAX_WEIGHTS:,}")

    def read(self, tensor: Any) -> HostArray:
        """Return a tensor in its own type. One that is not among `TYPES` is empty, and whatever uses it is refused."""
        if type_name(tensor.data_type) not in TYPES:
            return np.empty(0, np.float32)
        try:
            is_external = tensor.data_location == onnx.TensorProto.EXTERNAL
            return self._external(tensor) if is_external else onnx.numpy_helper.to_array(tensor)
        except (ValueError, OverflowError) as error:
            raise Damage(f"its tensor '{tensor.name}' is damaged ({error}). Export it again") from None

    def _external(self, tensor: Any) -> HostArray:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        file = self._file_beside(str(entries.get("location", "")))
        dtype, count = np.dtype(type_name(tensor.data_type)).newbyteorder("<"), math.prod(tensor.dims)
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", count * dtype.itemsize))
        if length != count * dtype.itemsize or offset < 0:
            raise ValueError(f"{length:,} bytes at {offset:,} do not hold its shape")
        if offset + length > file.stat().st_size:
            raise Damage(f"its weights in {file.name} are cut off. Copy that file again")
        self.files.add(file)
        return np.fromfile(file, dtype, count, offset=offset).reshape(tuple(tensor.dims))

    def _file_beside(self, location: str) -> Path:
        if self._path is None:
            raise Damage(f"its weights are in the file {location!r}. Load it by its path, so that this can be found")
        file = self._path.parent / (location if sys.platform == "win32" else location.replace("\\", "/"))
        # A model hub's cache links both the model and its weights to one other folder.
        folders = self._path.parent.resolve(), self._path.resolve().parent
        written, real = PureWindowsPath(location), Path(os.path.realpath(file))  # `resolve` raises at a loop of links
        if written.anchor or ".." in written.parts or not any(map(real.is_relative_to, folders)):
            raise Damage(f"its weights are in {location!r}, which is outside its folder. Save them beside it")
        if not file.is_file():
            raise Damage(f"its weights are in {location!r}, which is not in its folder. Copy that file there too")
        return file
