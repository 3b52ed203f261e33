"""Every object's area, box and COCO run-length text, from one pass over an id map."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gtpipe._jit import kernel
from gtpipe.perception.model.element_type import Array

# A run and the gap before it, as two signed numbers of up to 35 bits.
_MOST_BYTES_A_RUN = 14


class Region(NamedTuple):
    area: int
    box: tuple[int, int, int, int]
    counts: str


def measure(ids: Array, wanted: Iterable[int]) -> dict[int, Region]:
    """`ids` is C-contiguous int32. An id that does not occur has area 0. The background's has no region."""
    distinct = np.array(sorted({id_ for id_ in wanted if id_ is not None and id_ > 0}), np.int32)
    height, width = ids.shape
    is_start = np.ones(ids.shape, bool)
    np.not_equal(ids[1:], ids[:-1], out=is_start[1:])
    places = np.flatnonzero(is_start)
    starts, slots = np.empty(len(places) + 1, np.int64), np.empty(len(places), np.int64)
    _sort_runs(places, ids.reshape(-1)[places], distinct, height, np.zeros(width + 1, np.int64), starts, slots)

    room = (np.bincount(slots, minlength=len(distinct) + 1)[:-1] + 1) * _MOST_BYTES_A_RUN
    text, table = np.empty(room.sum(), np.uint8), np.zeros((len(distinct), 10), np.int64)
    table[:, 1:3] = width, height
    table[:, 5] = firsts = np.cumsum(room) - room
    _encode(starts, slots, height, table, text)
    view = text.data
    return {
        id_: Region(area, (left, top, right - left, bottom - top), str(view[first:end], "ascii"))
        for id_, first, (area, left, top, right, bottom, end) in zip(
            distinct.tolist(), firsts.tolist(), table[:, :6].tolist(), strict=True
        )
    }


@kernel("void(int64[::1], int32[::1], int32[::1], int64, int64[::1], int64[::1], int64[::1])")
def _sort_runs(
    places: Array, ids: Array, wanted: Array, height: int, next_in: Array, starts: Array, slots: Array
) -> None:
    """From the order of rows to COCO's order of columns. The last slot is for the ids that are not wanted."""
    width = len(next_in) - 1
    for place in places:
        next_in[place % width + 1] += 1
    for x in range(width):
        next_in[x + 1] += next_in[x]
    slot = len(wanted)
    for run in range(len(places)):
        if run == 0 or ids[run] != ids[run - 1]:
            slot, high = 0, len(wanted)
            while slot < high:
                middle = (slot + high) >> 1
                if wanted[middle] < ids[run]:
                    slot = middle + 1
                else:
                    high = middle
            if slot < len(wanted) and wanted[slot] != ids[run]:
                slot = len(wanted)
        y = places[run] // width
        x = places[run] - y * width
        starts[next_in[x]], slots[next_in[x]] = x * height + y, slot
        next_in[x] += 1
    starts[len(places)] = width * height


@kernel("void(int64[::1], int64[::1], int64, int64[:, ::1], uint8[::1])")
def _encode(starts: Array, slots: Array, height: int, table: Array, text: Array) -> None:
    """A row of `table` is: area, left, top, right, bottom; where its text ends; the pixels and the counts that this
    covers; and its last two counts."""
    runs = len(slots)
    for run in range(runs + len(table)):
        # After the runs, each object's closing gap.
        slot = slots[run] if run < runs else run - runs
        if slot == len(table):
            continue
        own, start, end = table[slot], starts[min(run, runs)], starts[min(run + 1, runs)]
        gap_ends = run == 0 or run >= runs or slots[run - 1] != slot
        run_ends = run < runs and (run + 1 == runs or slots[run + 1] != slot)
        if run < runs:
            x = start // height
            own[0] += end - start
            own[1], own[2] = min(own[1], x), min(own[2], start - x * height)
            own[3], own[4] = x + 1, max(own[4], end - x * height)
        elif own[6] == start:
            continue
        for part in range(0 if gap_ends else 1, 2 if run_ends else 1):
            count = (end if part else start) - own[6]
            value = count - own[8] if own[7] > 2 else count
            own[6], own[7], own[8], own[9] = own[6] + count, own[7] + 1, own[9], count
            more = True
            while more:
                bits, value = value & 31, value >> 5
                more = value != (-1 if bits & 16 else 0)
                text[own[5]] = 48 + bits + 32 * more
                own[5] += 1
