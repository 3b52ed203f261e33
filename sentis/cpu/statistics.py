"""The CPU kernel of `id_stats`."""

import numpy as np

from gtpipe._jit import kernel
from gtpipe.sentis.device import Device
from gtpipe.sentis.storage import HostArray


def id_stats(device: Device, out: HostArray, x: HostArray, ids: HostArray) -> None:
    """Run `id_stats`, in one pass over the runs of equal ids in each row."""
    _scan_runs(out, x, ids)


@kernel("void(int32[:, :, ::1], Array(int32, 3, 'C', readonly=True), Array(int32, 2, 'C', readonly=True))")
def _scan_runs(out: HostArray, x: HostArray, ids: HostArray) -> None:
    width, count = x.shape[2], ids.shape[1]
    # An open-addressed table from an id to its first place in `ids`, at most a quarter full.
    bits = 2
    while 1 << bits < 4 * count:
        bits += 1
    places = np.empty(1 << bits, np.int32)
    ends = np.empty(width + 1, np.uint32)
    changes = np.zeros(width + 8, np.uint8)
    change_words = changes[: len(changes) // 8 * 8].view(np.uint64)

    def slot_of(value: int, wanted: HostArray) -> int:
        slot = (value * 2654435761 & 0xFFFFFFFF) >> 32 - bits
        while places[slot] >= 0 and wanted[places[slot]] != value:
            slot = slot + 1 & (1 << bits) - 1
        return slot

    for item in range(len(out)):
        stats, image, wanted = out[item], x[item % len(x)], ids[item % len(ids)]
        stats[:] = 0
        places[:] = -1
        for place in range(count - 1, -1, -1):
            places[slot_of(wanted[place], wanted)] = place
        for y in range(x.shape[1] if width else 0):
            row, following = image[y], image[y, 1:]
            # Mark where runs end with a loop that vectorises, then pass over eight unmarked pixels at a time.
            for column in range(width - 1):
                changes[column] = row[column] != following[column]
            changes[width - 1] = 1
            runs = 0
            for word in range(len(change_words)):
                if change_words[word]:
                    for column in range(8 * word, 8 * word + 8):
                        ends[runs] = column + 1
                        runs += changes[column]
            start = 0
            for run in range(runs):
                end = int(ends[run])
                place = places[slot_of(row[start], wanted)]
                if place >= 0:
                    if stats[place, 0] == 0:
                        stats[place, 1], stats[place, 2] = start, y
                    stats[place, 0] += end - start
                    stats[place, 1] = min(stats[place, 1], start)
                    stats[place, 3] = max(stats[place, 3], end)
                    stats[place, 4] = y + 1
                start = end
        for place in range(count):
            first = places[slot_of(wanted[place], wanted)]
            if first == place:
                stats[place, 3] -= stats[place, 1]
                stats[place, 4] -= stats[place, 2]
            else:
                for field in range(5):
                    stats[place, field] = stats[first, field]
