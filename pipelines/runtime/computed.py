"""Tensors that a kernel wrote, which stay on the device until somebody reads them."""

import threading
from collections.abc import Sequence

from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.tensor_column import Rows, TensorColumn, taken
from gtpipe.sentis.device import Device, DeviceArray


class Stack:
    """One output of a group, as an array on the device with a row for each capture."""

    def __init__(self, array: DeviceArray, device: Device) -> None:
        self.array, self._device = array, device
        self._downloading = threading.Lock()
        self._downloaded: Array | None = None

    @property
    def on_host(self) -> Array:
        """The array, which is downloaded once."""
        with self._downloading:
            if self._downloaded is None:
                self._downloaded = self._device.download(self.array)
            return self._downloaded


class ComputedColumn(TensorColumn):
    """Some rows of a stack; by default, all."""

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
        return self.stack.on_host[self.rows[row], ...]
