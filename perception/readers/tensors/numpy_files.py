"""`.npy` and `.npz` files. A header's claims are held against the file's size, and nothing is ever unpickled."""

import contextlib
import math
import threading
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from typing import IO, Any, Literal, NamedTuple

import numpy as np
from numpy.lib import format as npy

from gtpipe.errors import DataError
from gtpipe.perception.io.cache import ByteCache
from gtpipe.perception.io.disk import mapped
from gtpipe.perception.io.limits import MAX_JSON_BYTES
from gtpipe.perception.io.locations import local_path, size_of
from gtpipe.perception.io.source_files import Damage, printable, reading
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.location import Location
from gtpipe.perception.readers.common.inference import TypedTensor, checked_type
from gtpipe.perception.readers.tensors.parsing import check_row_count, parsing

# The most that deflate can do.
_MAX_RATIO = 1032
_MOST_EMPTY = 100_000
# NumPy parses a header with `ast`, which Python 3.11 can get wrong when two threads use it at once.
_header_lock = threading.Lock()
_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    ValueError,
    TypeError,
    EOFError,
    RuntimeError,
    SyntaxError,
    tokenize.TokenError,
)
_parsing = partial(parsing, "a NumPy", _ERRORS)


class _Mapped(NamedTuple):
    """A mapped array, which takes no room in a cache."""

    values: Array
    nbytes: int = 0


class StoredArray(NamedTuple):
    """An array in a file, known by its header."""

    path: Location
    member: str | None
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    is_fortran: bool
    offset: int

    def as_value(self) -> Any:
        """Return the whole array as one row's value."""
        return self._strings() if self.dtype.kind in "US" else TypedTensor(self.dtype, self.shape, self.load)

    def as_rows(self, cache: ByteCache) -> list[Any]:
        """Return a value for each index of the first axis."""
        check_row_count(self.shape[0])
        if self.dtype.kind in "US":
            return list(self._strings())
        checked_type(self.dtype, self.shape[1:])
        return [TypedTensor(self.dtype, self.shape[1:], self._row, cache, row) for row in range(self.shape[0])]

    def load(self) -> Array:
        """Read the whole array."""
        with self._opened() as file:
            found = _header(self.path, self.member, file, math.inf)
            if found != self:
                raise DataError(f"{self.path} has changed since it was opened. Open it again.")
            content = bytearray(file.read(math.prod(self.shape) * self.dtype.itemsize))
            return np.ndarray(self.shape, self.dtype, content, order="F" if self.is_fortran else "C")

    def _strings(self) -> Any:
        if math.prod(self.shape) * self.dtype.itemsize > MAX_JSON_BYTES:
            raise Damage(f"its strings are past the limit of {MAX_JSON_BYTES:,} bytes")
        with _parsing():
            return (np.char.decode(self.load()) if self.dtype.kind == "S" else self.load()).tolist()

    def _row(self, cache: ByteCache, row: int) -> Array:
        return np.array(cache.get((self.path, self.member), partial(self._map, cache)).values[row])

    def _map(self, cache: ByteCache) -> _Mapped:
        """Map the array. One in a bucket or an archive goes to a temporary file first, which also checks a CRC."""
        local = local_path(self.path) if self.member is None else None
        with self._opened() as file:
            size = self.offset + math.prod(self.shape) * self.dtype.itemsize
            content = mapped(local) if local else cache.spill(file, size)
            order: Literal["C", "F"] = "F" if self.is_fortran else "C"
            return _Mapped(np.ndarray(self.shape, self.dtype, content, self.offset, order=order))

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        with reading(self.path), _parsing(), contextlib.ExitStack() as stack:
            file = stack.enter_context(self.path.open("rb"))
            if self.member is not None:
                file = stack.enter_context(stack.enter_context(zipfile.ZipFile(file)).open(self.member))
            yield file


def arrays_in(path: Location, lone_name: str) -> dict[str, StoredArray]:
    """Return a file's arrays by name. That of a `.npy` file is called `lone_name`. Raises Damage."""
    with path.open("rb") as file, _parsing():
        size = size_of(path)
        if file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX:
            file.seek(0)
            return {lone_name: _header(path, None, file, size)}
        arrays = {}
        with zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or member.header_offset < 0:
                    raise ValueError(f"{member.filename} is not stored as NumPy stores it")
                with archive.open(member) as stream:
                    header = _header(path, member.filename, stream, min(member.file_size, size * _MAX_RATIO))
                arrays[printable(member.filename.removesuffix(".npy"))] = header
        return arrays


def _header(path: Location, member: str | None, file: IO[bytes], size: float) -> StoredArray:
    """Read an array's header, and check it against the `size` of the file."""
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    with _header_lock:
        shape, is_fortran, dtype = read(file)
    what = f"the array {member}" if member else "the array"
    if dtype.hasobject:
        raise Damage(f"{what} holds pickled objects, which can run code and are not read")
    if min(shape, default=0) < 0 or math.prod(shape) * max(dtype.itemsize, 1) > size - file.tell():
        raise Damage(f"{what} claims the shape {shape}, but the file is too short for that")
    # The lengths before a zero cost the file nothing, but each row or list that they stand for costs memory.
    if 0 in shape and math.prod(shape[: shape.index(0)]) > _MOST_EMPTY:
        raise Damage(f"{what} claims the shape {shape}, which holds nothing")
    return StoredArray(path, member, dtype, shape, is_fortran, file.tell())
