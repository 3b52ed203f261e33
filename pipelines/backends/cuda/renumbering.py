"""Renumbering a merge's label ids on the GPU, so that its masks cross the bus packed, as any others do."""

import numpy as np

from gtpipe._integers import ceil_div
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.renumbering import Renumbering
from gtpipe.perception.store.packed_column import PackedColumn
from gtpipe.pipelines.backends.cuda import gpu_bands
from gtpipe.sentis.device import DeviceArray

_BLOCK = 256
_IDS_A_THREAD = 16
_MOST_BLOCKS_A_ROW = 1024

# `words` has three for each row: where its pairs of an old and a new id start and end, and a flag for a refused id.
_KERNEL = """
extern "C" __global__ void kernel(ID* ids, long long count, unsigned long long* words) {
    unsigned long long* row = words + 3 * blockIdx.x;
    const unsigned long long* pairs = words + row[0];
    int length = (row[1] - row[0]) / 2;
    ids += blockIdx.x * count;
    for (long long at = blockIdx.y * blockDim.x + threadIdx.x; length && at < count; at += gridDim.y * blockDim.x) {
        unsigned long long id = ids[at];
        int low = 0, high = length - 1;
        while (low < high) {
            int middle = (low + high) / 2;
            if (pairs[2 * middle] < id) low = middle + 1; else high = middle;
        }
        if (pairs[2 * low] != id) continue;
        if (pairs[2 * low + 1] == id) row[2] = 1;
        ids[at] = pairs[2 * low + 1];
    }
}"""
SOURCES = {
    size: f"#define ID unsigned {name}\n{_KERNEL}"
    for size, name in {1: "char", 2: "short", 4: "int", 8: "long long"}.items()
}
"""The kernel for each size of an id."""


class RenumberingTransfer(gpu_bands.PackedTransfer):
    """Packed tensors whose ids change once they are decoded. The tables are uploaded behind the tensors."""

    def __init__(self, tensors: PackedColumn) -> None:
        super().__init__(tensors)
        tables: list[Array] = []
        places: dict[Renumbering | None, tuple[int, int, int]] = {None: (0, 0, 0)}
        end = 3 * len(tensors)
        for renumbering in filter(None, set(tensors.renumberings)):
            tables.append(renumbering.table(tensors.dtype).reshape(-1))
            places[renumbering] = end, end + len(tables[-1]), 0
            end += len(tables[-1])
        rows = np.array([places[each] for each in tensors.renumberings], np.uint64)
        self._words = np.concatenate([rows.reshape(-1), *tables])
        start = 8 * ceil_div(self.sent, 8)
        self._place = slice(start, start + self._words.nbytes)
        self.sent = self._place.stop

    def describe(self) -> None:
        super().describe()
        self._staged[self._place] = self._words.view(np.uint8)

    def array(self, room: int) -> DeviceArray:
        ids = super().array(room)
        count = ids.size // len(ids)
        grid = len(ids), min(ceil_div(count, _BLOCK * _IDS_A_THREAD), _MOST_BLOCKS_A_ROW)
        gpu_bands.compiled(SOURCES[ids.itemsize])(grid, (_BLOCK,), (ids, count, self._uploaded[self._place]))
        return ids

    def fetch_status(self) -> None:
        super().fetch_status()
        self._uploaded[self._place].get(out=self._staged[self._place], blocking=False)

    def check(self) -> None:
        super().check()
        flags = self._staged[self._place].view(np.uint64)[2 : 3 * len(self._tensors) : 3]
        for tensor in filter(None, self._tensors.take(np.flatnonzero(flags).tolist())):
            tensor.read()  # the CPU raises the error that names the id
