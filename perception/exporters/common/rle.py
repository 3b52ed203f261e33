"""Every object's mask in COCO's run-length encoding, from one pass over an id map."""

from collections.abc import Iterable

import numpy as np

from gtpipe._jit import kernel
from gtpipe.perception.model.element_type import Array

# A run and the gap before it, as two signed numbers of up to 35 bits.
_MOST_BYTES_A_RUN = 14


def encode(ids: Array, wanted: Iterable[int]) -> dict[int, tuple[int, str]]:
    """The area and the `counts` string of each wanted id that occurs in a C-contiguous int32 map."""
    distinct = np.array(sorted({id_ for id_ in wanted if id_ > 0}), np.int32)
    height, width = ids.shape
    is_start = np.ones(ids.shape, bool)
    np.not_equal(ids[1:], ids[:-1], out=is_start[1:])
    places = np.flatnonzero(is_start)
    starts, slots = np.empty(len(places) + 1, np.int64), np.empty(len(places), np.int64)
    _sort_runs(places, ids.reshape(-1)[places], distinct, height, np.zeros(width + 1, np.int64), starts, slots)

    room = (np.bincount(slots, minlength=len(distinct) + 1)[:-1] + 1) * _MOST_BYTES_A_RUN
    text, firsts = np.empty(room.sum(), np.uint8), np.cumsum(room) - room
    ends = firsts.copy()
    _write_counts(starts, slots, np.zeros((len(distinct), 4), np.int64), ends, text)
    areas = np.bincount(slots, np.diff(starts), len(distinct) + 1)[:-1].astype(np.int64)
    spans = zip(distinct.tolist(), areas.tolist(), firsts.tolist(), ends.tolist(), strict=True)
    return {id_: (area, str(text.data[first:end], "ascii")) for id_, area, first, end in spans if area}


@kernel("void(int64[::1], int32[::1], int32[::1], int64, int64[::1], int64[::1], int64[::1])")
def _sort_runs(
    places: Array, ids: Array, wanted: Array, height: int, next_in: Array, starts: Array, slots: Array
) -> None:
    """Sort the vertical runs into COCO's order, column by column. The last slot is for the ids that are not wanted."""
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


@kernel("void(int64[::1], int64[::1], int64[:, ::1], int64[::1], uint8[::1])")
def _write_counts(starts: Array, slots: Array, states: Array, ends: Array, text: Array) -> None:
    """Append each run, and the gap before it, to its object's part of `text`, which `ends` points into.

    An object's state is the pixels that its text covers, the number of its counts, and its last two counts.
    """
    runs = len(slots)
    for run in range(runs + len(states)):
        # After the runs, each object's closing gap.
        slot = slots[run] if run < runs else run - runs
        if slot == len(states):
            continue
        own, start, end = states[slot], starts[min(run, runs)], starts[min(run + 1, runs)]
        if run >= runs and own[0] == start:
            continue
        gap_ends = run == 0 or run >= runs or slots[run - 1] != slot
        run_ends = run < runs and (run + 1 == runs or slots[run + 1] != slot)
        for part in range(0 if gap_ends else 1, 2 if run_ends else 1):
            count = (end if part else start) - own[0]
            value = count - own[2] if own[1] > 2 else count
            own[0], own[1], own[2], own[3] = own[0] + count, own[1] + 1, own[3], count
            more = True
            while more:
                bits, value = value & 31, value >> 5
                more = value != (-1 if bits & 16 else 0)
                text[ends[slot]] = 48 + bits + 32 * more
                ends[slot] += 1
