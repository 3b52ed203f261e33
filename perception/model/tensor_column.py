"""Tensors that know their shape and are decoded only when they are read: one capture's, and a column of them."""

import functools
import itertools
import threading
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar, overload

import numpy as np

from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.location import Location
from gtpipe.perception.model.renumbering import Renumbering

Shape = tuple[int, ...]
Rows = slice | Sequence[int]

_Item = TypeVar("_Item")
_Column = TypeVar("_Column", bound="TensorColumn")


class LazyTensor:
    """One capture's tensor. Making it is cheap; `read` does the work, mostly without the GIL."""

    origin: "TensorColumn | None" = None
    """The column that it was taken out of, at `row`. Tensors that come together again are read as that column is."""
    row = 0
    is_shared = False
    """Whether several rows hold it, so that it is decoded once and kept."""

    def __init__(self, shape: Shape, read: Callable[[Array | None], Array], path: Location | None = None) -> None:
        """`read(out)` returns the values, and may put them in `out`. `path` is the image file whose pixels they are."""
        self.shape, self._read, self.path = shape, read, path

    @staticmethod
    def of(array: Array) -> "LazyTensor":
        """Wrap an array that is already in memory."""
        return LazyTensor.loading(array.shape, functools.partial(np.asarray, array, order="C"))

    @staticmethod
    def loading(shape: Shape, load: Callable[[], Array]) -> "LazyTensor":
        """Make a tensor whose values `load()` returns."""
        return LazyTensor(shape, functools.partial(_loaded, load))

    def read(self, out: Array | None = None) -> Array:
        """Return the values, C-contiguous, in `out` if it is given. Without `out` the array may be read-only.

        Raises DataError, naming the file, if the stored values are damaged.
        """
        values = self._read(out)
        if out is None or values is out:
            return values
        out[...] = values
        return out

    def packed_bytes(self) -> "PackedBytes | None":
        """Return its packed form, if it has one. Raises as `read` does."""
        return self.origin.packed_bytes(self.row) if self.origin else None


class PackedBytes(NamedTuple):
    """A tensor in the form in which a packed dataset stores it."""

    dtype: np.dtype[Any]
    packing: tuple[int, int, int]
    read: Callable[[], tuple[Array, int]]
    """Returns the bytes and their checksum."""


class Piece(NamedTuple, Generic[_Column]):
    """Some rows of a column, and their tensors as a column of their own."""

    rows: Sequence[int]
    tensors: _Column


class TensorColumn(Sequence[LazyTensor | None]):
    """One tensor column of a few captures, with None for a null.

    A subclass holds tensors of one shape, none of them null, and does no Python for each: at a GPU's rate, that would
    take longer than decoding. Any other mix is a list, which turns back into the subclass when alike rows are taken.
    """

    shape: Shape | None
    """Of the first row. None if that is null."""
    has_nulls = False
    is_packed_in_memory = False
    """Whether `packed_bytes` has every tensor at hand, with nothing to read or to compress."""

    @staticmethod
    def of(tensors: Iterable[LazyTensor | None]) -> "TensorColumn":
        """Make a column of these tensors."""
        return _ListColumn(list(tensors)).simplified()

    @staticmethod
    def of_arrays(arrays: Iterable[Array | None]) -> "TensorColumn":
        """Make a column of arrays that are already in memory."""
        return _ListColumn([None if array is None else LazyTensor.of(array) for array in arrays])

    @staticmethod
    def nulls(count: int) -> "TensorColumn":
        return _ListColumn([None] * count)

    @staticmethod
    def concatenate(columns: Sequence["TensorColumn"]) -> "TensorColumn":
        """Put columns end to end."""
        if len(columns) == 1:
            return columns[0]
        if len({column.join_key for column in columns}) == 1:
            return columns[0]._joined(columns)
        return TensorColumn.of(itertools.chain(*columns))

    @property
    def join_key(self) -> Hashable:
        """Equal for columns that `_joined` can make one."""
        return id(self)

    def _joined(self, columns: Sequence[Any]) -> "TensorColumn":
        return _ListColumn(list(itertools.chain(*columns)))

    @abstractmethod
    def take(self, rows: Rows) -> "TensorColumn":
        """Return these rows, in this order."""

    def _read_row(self, row: int, out: Array | None) -> Array:
        """Return one row's values, which may be put in `out`. A subclass gives either this or `_tensor`."""
        raise NotImplementedError

    @overload
    def __getitem__(self, index: int) -> LazyTensor | None: ...
    @overload
    def __getitem__(self, index: slice) -> "TensorColumn": ...
    def __getitem__(self, index: int | slice) -> "LazyTensor | TensorColumn | None":
        return self.take(index) if isinstance(index, slice) else self._tensor(range(len(self))[index])

    def __iter__(self) -> Iterator[LazyTensor | None]:
        return map(self._tensor, range(len(self)))

    def _tensor(self, row: int) -> LazyTensor | None:
        assert self.shape is not None
        tensor = LazyTensor(self.shape, functools.partial(self._read_row, row))
        tensor.origin, tensor.row = self, row
        return tensor

    def shapes(self) -> set[Shape]:
        """Return the distinct shapes of the tensors that are not null."""
        return set() if self.shape is None else {self.shape}

    def is_null(self) -> Array:
        """Return a flag for each row."""
        return np.array([tensor is None for tensor in self]) if self.has_nulls else np.zeros(len(self), bool)

    def read_into(self, out: Array) -> None:
        """Decode each tensor into its row of `out`, with zeros for a null."""
        for row, tensor in enumerate(self):
            if tensor is None:
                out[row, ...] = 0
            else:
                tensor.read(out[row, ...])

    def packed_bytes(self, row: int) -> PackedBytes | None:
        """Return a row's packed form, if it has one, so that a writer need not decode it and pack it again."""
        return None

    def map(self, function: Callable[[Array], Array]) -> "TensorColumn":
        """Apply `function` to each tensor when it is read. It must keep the shape."""

        def mapped(tensor: LazyTensor) -> LazyTensor:
            return LazyTensor.loading(tensor.shape, lambda: function(tensor.read()))

        return _ListColumn([tensor and mapped(tensor) for tensor in self])

    def renumbered(self, renumbering: Renumbering) -> "TensorColumn":
        """Change the ids in each tensor. Unlike `map`, this leaves packed tensors for any backend to decode."""
        return self.map(renumbering.copy_of)

    def cropped(self, bounds: Array) -> "TensorColumn":
        """Let `read_into` fill only part of each tensor.

        A row of `bounds` has a start and an end on the tensor's first axis, and may go on with those on its second.
        """
        return self

    def repeated(self, rows: Sequence[int]) -> "TensorColumn":
        """Take these rows. A tensor that is taken several times is decoded once."""
        uses = Counter(rows)
        if len(uses) == len(rows):
            return self.take(rows)
        tensors = {row: _shared(self[row]) if count > 1 else self[row] for row, count in uses.items()}
        return _ListColumn([tensors[row] for row in rows])

    def consists_of(self, kind: "type[TensorColumn]") -> bool:
        """Say whether every tensor is held by that subclass."""
        return isinstance(self, kind)

    def pieces(self, kind: type[_Column]) -> list[Piece[_Column]]:
        """Return the tensors that this subclass holds, in as few columns as possible."""
        return [piece for piece in self._pieces() if isinstance(piece.tensors, kind)]

    def _pieces(self) -> list[Piece[Any]]:
        return [Piece(range(len(self)), self)]

    def with_pieces(self, pieces: Iterable[Piece[Any]]) -> "TensorColumn":
        """Return the column with the pieces' tensors in their rows. Shared tensors are not replaced."""
        tensors = list(self)
        for rows, replacements in pieces:
            for row, replacement in zip(rows, replacements, strict=True):
                old = tensors[row]
                tensors[row] = old if old and old.is_shared else replacement
        return TensorColumn.of(tensors)


class _ListColumn(TensorColumn):
    """Any tensors and nulls."""

    def __init__(self, tensors: Sequence[LazyTensor | None]) -> None:
        self._tensors, self.has_nulls = tensors, None in tensors
        self.shape = tensors[0].shape if tensors and tensors[0] else None

    def simplified(self) -> TensorColumn:
        """Return the same rows as a column of their origins' class, if they all fit in one."""
        keys = set()
        for tensor in self._tensors:
            if tensor is None or tensor.origin is None or tensor.is_shared:
                return self
            keys.add(tensor.origin.join_key)
        if len(keys) != 1:
            return self
        piece: Piece[TensorColumn] = self._pieces()[0]
        return piece.tensors.take(np.argsort(piece.rows).tolist())

    def __len__(self) -> int:
        return len(self._tensors)

    def take(self, rows: Rows) -> TensorColumn:
        return TensorColumn.of(taken(self._tensors, rows))

    def _tensor(self, row: int) -> LazyTensor | None:
        return self._tensors[row]

    def shapes(self) -> set[Shape]:
        return {tensor.shape for tensor in self._tensors if tensor}

    @property
    def is_packed_in_memory(self) -> bool:  # type: ignore[override]
        return all(tensor.origin and tensor.origin.is_packed_in_memory for tensor in self._tensors if tensor)

    def packed_bytes(self, row: int) -> PackedBytes | None:
        tensor = self._tensors[row]
        return tensor.packed_bytes() if tensor else None

    def renumbered(self, renumbering: Renumbering) -> TensorColumn:
        pieces = (Piece(rows, tensors.renumbered(renumbering)) for rows, tensors in self._pieces())
        return self.map(renumbering.copy_of).with_pieces(pieces)

    def cropped(self, bounds: Array) -> TensorColumn:
        return self.with_pieces(Piece(rows, tensors.cropped(bounds[rows])) for rows, tensors in self._pieces())

    def consists_of(self, kind: type[TensorColumn]) -> bool:
        return all(isinstance(tensor.origin, kind) for tensor in self._tensors if tensor)

    def _pieces(self) -> list[Piece[Any]]:
        # For each origin, the rows here and the rows there.
        places: dict[TensorColumn, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for row, tensor in enumerate(self._tensors):
            if tensor and tensor.origin is not None:
                here, there = places[tensor.origin]
                here.append(row)
                there.append(tensor.row)
        joinable = defaultdict(list)
        for origin, (here, there) in places.items():
            joinable[origin.join_key].append(Piece(here, origin.take(there)))
        return [
            Piece([row for each in pieces for row in each.rows], self.concatenate([each.tensors for each in pieces]))
            for pieces in joinable.values()
        ]


def taken(items: Sequence[_Item], rows: Rows) -> Sequence[_Item]:
    """Return the items at these rows."""
    return items[rows] if isinstance(rows, slice) else [items[row] for row in rows]


def array_to_fill(out: Array | None, shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Return `out` if it has exactly this form, and otherwise a new array. Kernels check no bounds."""
    if out is not None and out.shape == shape and out.dtype == dtype and out.flags.carray:
        return out
    return np.empty(shape, dtype)


def once(function: Callable[[], _Item]) -> Callable[[], _Item]:
    """Wrap `function` so that its first result is kept. Threads that ask for it meanwhile wait."""
    lock, results = threading.Lock(), list[_Item]()

    def result() -> _Item:
        with lock:
            if not results:
                results.append(function())
        return results[0]

    return result


def _loaded(load: Callable[[], Array], out: Array | None) -> Array:
    return np.asarray(load(), order="C")


def _shared(tensor: LazyTensor | None) -> LazyTensor | None:
    if tensor is None or tensor.is_shared:
        return tensor
    shared = LazyTensor.loading(tensor.shape, once(tensor.read))
    shared.origin, shared.row, shared.is_shared = tensor.origin, tensor.row, True
    return shared
