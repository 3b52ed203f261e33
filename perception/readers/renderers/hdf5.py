"""Reading the arrays at the root of an HDF5 file. Nothing outside the file is ever opened."""

import contextlib
import json
import math
from collections.abc import Iterator
from typing import Any

from gtpipe.errors import UsageError
from gtpipe.perception.io.limits import MAX_IMAGE_BYTES, MAX_JSON_BYTES
from gtpipe.perception.io.source_files import Damage, reading
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.location import Location
from gtpipe.perception.readers.tensors.parsing import parsing

_ERRORS = OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError


class Hdf5File:
    """An open file. Its methods raise Damage for an array that is absent, too large or of another type."""

    def __init__(self, h5py: Any, file: Any) -> None:
        self._h5py, self._file = h5py, file
        self.keys: list[str] = list(map(str, file))
        self._datasets: dict[str, Any] = {}

    def shape(self, key: str) -> tuple[int, ...]:
        return tuple(self._dataset(key).shape or ())

    def array(self, key: str, types: str, index: tuple[int, ...] = ()) -> Array:
        """Read an array, or a part of it. `types` has NumPy's letters for the kinds that it may be."""
        dataset = self._dataset(key)
        if dataset.dtype.kind not in types:
            raise Damage(f"'{key}' holds {dataset.dtype}, which is not what BlenderProc writes there")
        # A few bytes can claim any shape, and a chunk is decoded whole.
        if max(dataset.size or 0, math.prod(dataset.chunks or ())) * dataset.dtype.itemsize > MAX_IMAGE_BYTES:
            raise Damage(f"'{key}' is past the limit of {MAX_IMAGE_BYTES:,} bytes")
        values: Array = dataset[index]
        return values

    def json(self, key: str) -> Any:
        """Parse a byte string of JSON."""
        if self.shape(key) or self._dataset(key).dtype.itemsize > MAX_JSON_BYTES:
            raise Damage(f"'{key}' should be one string of at most {MAX_JSON_BYTES:,} bytes")
        text = bytes(self.array(key, "S"))
        try:
            return json.loads(text, parse_constant=str)
        except (ValueError, RecursionError):
            raise Damage(f"'{key}' is not JSON") from None

    def _dataset(self, key: str) -> Any:
        if key not in self._datasets:
            # A soft link can lead to an external one, so only the link itself is looked at first.
            link = self._file.get(key, getlink=True)
            if link is None:
                raise Damage(f"it has no '{key}'")
            dataset = self._file[key] if isinstance(link, self._h5py.HardLink) else None
            if not isinstance(dataset, self._h5py.Dataset) or dataset.external or dataset.is_virtual:
                raise Damage(f"'{key}' is not an array in this file, and links and external storage are not followed")
            self._datasets[key] = dataset
        return self._datasets[key]


@contextlib.contextmanager
def opened(path: Location) -> Iterator[Hdf5File]:
    """Open a file, and blame it for any damage found inside the block."""
    try:
        import h5py
    except ImportError:
        raise UsageError(
            f"Reading {path} needs h5py. Install the hdf5 extra from your clone of gtpipe: pip install '.[hdf5]'"
        ) from None
    with reading(path), path.open("rb") as stream, parsing("an HDF5", _ERRORS), h5py.File(stream, "r") as file:
        yield Hdf5File(h5py, file)
