"""The GPU kernels of `id_stats`."""

import numpy as np

from gtpipe._integers import ceil_div
from gtpipe.sentis.device import Device, DeviceArray
from gtpipe.sentis.gpu.runtime import launch

_SEGMENT = 16

# `places` is an open-addressed table for each item, from an id to 1 + a place of it in `ids`.
_PROLOGUE = """
extern "C" __global__ void kernel(long long threads, int* out, int* sums, int* tables, const int* x,
                                  const int* all_ids, int height, int width, int count, int bits,
                                  int x_items, int ids_items) {
    long long thread = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (thread >= threads) return;
    int segments = (width + SEGMENT - 1) / SEGMENT;
    long long item = thread / (PER_ITEM);
    const int* ids = all_ids + item % ids_items * count;
    int* places = tables + (item << bits);
    auto home = [&](int id) { return (unsigned)id * 2654435761u >> (32 - bits); };
    auto next = [&](unsigned slot) { return (slot + 1) & ((1u << bits) - 1); };
    auto sums_of = [&](int id) {
        unsigned slot = home(id);
        while (places[slot] && ids[places[slot] - 1] != id) slot = next(slot);
        return places[slot] ? sums + (item * count + places[slot] - 1) * 5 : nullptr;
    };
""".replace("SEGMENT", str(_SEGMENT))

_INSERT = """
    int place = thread % count;
    for (unsigned slot = home(ids[place]);; slot = next(slot)) {
        int holder = atomicCAS(places + slot, 0, place + 1);
        if (holder == 0 || ids[holder - 1] == ids[place]) return;
    }
}"""

# Every bound is kept as a maximum, so that all start from zero.
_SCAN = f"""
    int y = thread / segments % height, start = thread % segments * {_SEGMENT};
    int stop = min(start + {_SEGMENT}, width);
    const int* row = x + (item % x_items * height + y) * width;
    for (int end = start + 1; end <= stop; ++end) {{
        if (end < stop && row[end] == row[start]) continue;
        if (int* sum = sums_of(row[start])) {{
            atomicAdd(sum, end - start);
            if (sum[1] < width - start) atomicMax(sum + 1, width - start);
            if (sum[2] < height - y) atomicMax(sum + 2, height - y);
            if (sum[3] < end) atomicMax(sum + 3, end);
            if (sum[4] < y + 1) atomicMax(sum + 4, y + 1);
        }}
        start = end;
    }}
}}"""

_FINISH = """
    const int* sum = sums_of(ids[thread % count]);
    int left = sum[0] ? width - sum[1] : 0, top = sum[0] ? height - sum[2] : 0;
    int* stats = out + thread * 5;
    stats[0] = sum[0], stats[1] = left, stats[2] = top, stats[3] = sum[3] - left, stats[4] = sum[4] - top;
}"""

_SOURCES = (
    _PROLOGUE.replace("PER_ITEM", "count") + _INSERT,
    _PROLOGUE.replace("PER_ITEM", "(long long)height * segments") + _SCAN,
    _PROLOGUE.replace("PER_ITEM", "count") + _FINISH,
)


def id_stats(device: Device, out: DeviceArray, x: DeviceArray, ids: DeviceArray) -> None:
    """Run `id_stats` in three launches: index the ids, scan the pixels, and turn the maxima into boxes."""
    (items, count, _), (height, width) = out.shape, x.shape[1:]
    bits = (4 * count - 1).bit_length()
    sums, tables = device.arrays.zeros_like(out), device.arrays.zeros(items << bits, np.int32)
    arguments = out, sums, tables, x, ids, *map(np.int32, (height, width, count, bits, len(x), len(ids)))
    for source, per_item in zip(_SOURCES, (count, height * ceil_div(width, _SEGMENT), count), strict=True):
        launch(source, items * per_item, (np.int64(items * per_item), *arguments))
