"""What a backend provides, and the forms in which tensors reach its kernels and come back from them."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gtpipe.perception.model.captures import Captures, ParallelMap
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.perception.model.tensor_column import Rows, Shape, TensorColumn, once, taken
from gtpipe.perception.store.packed_column import PackedColumn
from gtpipe.sentis.device import Device, DeviceArray
from gtpipe.sentis.graph.program import Executable


class Pace(NamedTuple):
    """How much work is under way at once."""

    rows: int
    """The rows of a group, which are computed together."""
    groups: int


class Unread(NamedTuple):
    """Tensors that are to become one array, with zeros for a null."""

    tensors: TensorColumn
    shape: Shape
    dtype: np.dtype[Any]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def part(self, rows: Rows) -> "Unread":
        return self._replace(tensors=self.tensors.take(rows))


class Stack:
    """One output of a group, as an array on the device with a row for each capture."""

    def __init__(self, array: DeviceArray, device: Device) -> None:
        self.array, self.on_host = array, once(lambda: device.download(array))


class ComputedColumn(TensorColumn):
    """Some rows of a stack; by default, all. They stay on the device until somebody reads them."""

    def __init__(self, stack: Stack, rows: Sequence[int] | None = None) -> None:
        self.stack, self.shape = stack, stack.array.shape[1:]
        self.rows = range(len(stack.array)) if rows is None else rows

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: Rows) -> "ComputedColumn":
        return ComputedColumn(self.stack, taken(self.rows, rows))

    def view(self) -> DeviceArray | None:
        """Return the rows as a view of the stack, or None if they are not consecutive."""
        start, stop = self.rows[0], self.rows[0] + len(self)
        return self.stack.array[start:stop] if list(self.rows) == list(range(start, stop)) else None

    def _read_row(self, row: int, out: Array | None) -> Array:
        return self.stack.on_host()[self.rows[row], ...]


class Backend(ABC):
    """Where a plan's kernels run. Safe to use from several threads."""

    device: Device
    decodes_again = False
    """Whether tensors are decoded for each stage that reads them, instead of being kept between stages."""

    @property
    def name(self) -> str:
        return self.device.name

    def stream(self) -> contextlib.AbstractContextManager[None]:
        """Return the block that all work must happen in. The work is done when the block ends."""
        return contextlib.nullcontext()

    def waiting(self) -> contextlib.AbstractContextManager[None]:
        """Return a block inside `stream` for long work on the host, during which other threads may use the device."""
        return contextlib.nullcontext()

    @abstractmethod
    def pace_loader(self, row_bytes: int, batch_size: int, threads: int, is_exact: bool) -> Pace:
        """Choose groups of whole batches. `is_exact` says that `row_bytes`, the size of a result, is no guess."""

    @abstractmethod
    def pace_writing(self, read_bytes: int, row_bytes: int, threads: int, packs: bool) -> Pace:
        """Choose groups for writing, where each that is under way belongs to a shard of its own."""

    @abstractmethod
    def supply(self, array: Array, dtype: np.dtype[Any]) -> DeviceArray:
        """Make a host array available to this stream's kernels."""

    @abstractmethod
    def read(self, unread: Unread, parallel_map: ParallelMap) -> DeviceArray:
        """Decode tensors into a new array on the device."""

    @abstractmethod
    def compute(
        self, executable: Executable, count: int, inputs: Sequence[Unread | DeviceArray], parallel_map: ParallelMap
    ) -> list[DeviceArray]:
        """Return the outputs for `count` captures, decoding a few of them at a time."""

    def should_defer(self, captures: Captures) -> bool:
        """Say whether a loader gains by making these captures' labels first, though a mask is then decoded twice."""
        return False

    def allocate(self, shape: Sequence[int], dtype: np.dtype[Any]) -> DeviceArray:
        """Allocate an array that may reach the user."""
        return self.device.empty(shape, dtype)

    def stack(self, unread: Unread, parallel_map: ParallelMap) -> DeviceArray:
        """Return tensors as one array on the device. Those that were computed side by side are not copied."""
        tensors = unread.tensors
        pieces = tensors.pieces(ComputedColumn) if tensors.consists_of(ComputedColumn) else []
        if not pieces:
            return self.read(unread, parallel_map)
        if len(pieces[0].rows) == len(tensors) and (view := pieces[0].tensors.view()) is not None:
            return view
        array = self.allocate((len(tensors), *unread.shape), unread.dtype)
        for row in np.flatnonzero(tensors.is_null()).tolist():
            array[row] = 0
        for rows, computed in pieces:
            for row, source in zip(rows, computed.rows, strict=True):
                array[row] = computed.stack.array[source]
        return array

    def decode_ahead(self, tensors: TensorColumn, parallel_map: ParallelMap) -> TensorColumn:
        """Decode a whole group's packed tensors in one go, which is faster than batch by batch."""
        if not isinstance(tensors, PackedColumn):
            return tensors
        array = self.read(Unread(tensors, tensors.shape, tensors.dtype), parallel_map)
        return ComputedColumn(Stack(array, self.device))

    def to_host(self, captures: Captures, packable: Sequence[Column]) -> Captures:
        """Return the captures with nothing left on the device. The `packable` columns may come back packed."""
        return captures

    def lend(self, array: DeviceArray) -> tuple[DeviceArray, Callable[[int | None], None]]:
        """Return a view for the user, and a function to call with each CUDA stream that the view is handed to."""
        return array, lambda stream: None

    def release(self) -> None:  # noqa: B027 - optional
        """Give back the memory that would have served the next pass."""
