"""The CPU kernels that rank, select and scatter, and that of `id_stats`."""

import functools

import numpy as np

from gtpipe._jit import kernel
from gtpipe.sentis.cpu.lanes import LANES, first_lane, lanewise, read, reduce_lanes, splat, write
from gtpipe.sentis.cpu.threads import SharedKernel, shared_kernel
from gtpipe.sentis.device import Device, around_axes, by_name
from gtpipe.sentis.enums import ScatterReductionMode
from gtpipe.sentis.graph.expr import INT_MAX, INT_MIN, Expr, maximum, minimum, where
from gtpipe.sentis.ops.selection import NON_ZERO_BLOCK, rank_key
from gtpipe.sentis.storage import HostArray

_FLOATS, _INTS = (f"Array({dtype}, 2, 'C', readonly=True)" for dtype in ("float32", "int32"))

_key = lanewise(rank_key)


@shared_kernel(f"int64[:, ::1], {_FLOATS}, boolean")
def _encode(start: int, stop: int, codes: HostArray, x: HostArray, largest: bool) -> None:
    """Encode each value as a number that sorts best first, with its index in the low half."""
    length, keys, zero = x.shape[1], np.empty(x.shape[1], np.int32), splat(0.0, LANES)
    for line in range(start, stop):
        for at in range(0, length, LANES):
            write(keys, at, length - at, _key(read(x, line * length + at, length - at, zero), largest))
        for at in range(length):
            codes[line, at] = ~np.int64(keys[at]) << 32 | at


@shared_kernel(f"int64[:, ::1], {_FLOATS}, boolean")
def _keep_best(start: int, stop: int, codes: HostArray, x: HostArray, largest: bool) -> None:
    """Keep only the lowest of `_encode`'s numbers, in a max-heap."""
    length, k, keys = x.shape[1], codes.shape[1], np.empty(LANES, np.int32)
    zero = splat(0.0, LANES)
    for line in range(start, stop):
        heap = codes[line]
        heap[:] = INT_MAX << 32
        for first in range(0, length, LANES):
            key = _key(read(x, line * length + first, length - first, zero), largest)
            if first_lane(reduce_lanes("max", key)) <= ~(heap[0] >> 32):
                continue
            write(keys, 0, LANES, key)
            for lane in range(min(LANES, length - first)):
                code, parent = ~np.int64(keys[lane]) << 32 | first + lane, 0
                if code > heap[0]:
                    continue
                while 2 * parent + 1 < k:
                    child = 2 * parent + 1
                    child += child + 1 < k and heap[child + 1] > heap[child]
                    if heap[child] < code:
                        break
                    heap[parent], parent = heap[child], child
                heap[parent] = code


def ranking(device: Device, out: HostArray, x: HostArray, axis: int, k: int | None, largest: bool) -> None:
    """Run the stage `ranking`: with a heap if k is small, and else by sorting whole lines."""
    outer, length, inner = around_axes(x.shape, axis)
    lines = np.ascontiguousarray(x.reshape(outer, length, inner).swapaxes(1, 2)).reshape(-1, length)
    fill, width = (_keep_best, k) if k is not None and 8 * k <= length else (_encode, length)
    codes = device.empty((len(lines), width), np.dtype(np.int64))
    fill(device.threads, len(lines), x.size, codes, lines, largest)
    codes.sort()
    out.reshape(outer, -1, inner)[...] = codes.reshape(outer, inner, width)[..., :k].swapaxes(1, 2)


def _covers(threshold: Expr, *corners: Expr) -> Expr:
    """Give 1 where the IoU of two boxes, each x1, y1, x2, y2, is above the threshold."""
    a, b = corners[:4], corners[4:]
    width, height = (minimum(a[at + 2], b[at + 2]) - maximum(a[at], b[at]) for at in (0, 1))
    overlap = where(width > 0.0, width, 0.0) * where(height > 0.0, height, 0.0)
    areas = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1])
    return where(overlap / (areas - overlap) > threshold, 1, 0)


_covering = lanewise(_covers)


@kernel(f"void(int32[:, ::1], {_FLOATS}, {_FLOATS}, {_INTS}, float32, float32)")
def _suppress(
    out: HostArray, boxes: HostArray, scores: HostArray, order: HostArray, iou_threshold: float, least_score: float
) -> None:
    total, zero = out.shape[1], splat(0.0, LANES)
    kept = np.empty((4, total), np.float32)
    for item in range(len(out)):
        count, corners = 0, boxes[item % len(boxes)]
        out[item] = -1
        for box in order[item % len(order)]:
            if least_score == least_score and not scores[item % len(scores), box] > least_score:
                break
            x1, y1, x2, y2 = corners[4 * box], corners[4 * box + 1], corners[4 * box + 2], corners[4 * box + 3]
            x1, y1, x2, y2 = np.fmin(x1, x2), np.fmin(y1, y2), np.fmax(x1, x2), np.fmax(y1, y2)
            for at in range(0, count, LANES):
                left, top = read(kept, at, count - at, zero), read(kept, total + at, count - at, zero)
                right, low = read(kept, 2 * total + at, count - at, zero), read(kept, 3 * total + at, count - at, zero)
                if first_lane(reduce_lanes("max", _covering(iou_threshold, left, top, right, low, x1, y1, x2, y2))):
                    break
            else:
                kept[0, count], kept[1, count], kept[2, count], kept[3, count] = x1, y1, x2, y2
                out[item, count] = box
                count += 1


def suppress(
    device: Device,
    out: HostArray,
    boxes: HostArray,
    scores: HostArray,
    order: HostArray,
    iou_threshold: float,
    least_score: float,
) -> None:
    """Run the stage `suppress`."""
    _suppress(out, boxes.reshape(len(boxes), -1), scores, order, iou_threshold, least_score)


def _as_bits(x: HostArray) -> tuple[HostArray, int]:
    """Return each item's values as flat ints, and the mask of the bits that are all 0 only in a zero."""
    return x.reshape(len(x), -1).view(np.int32), ~INT_MIN if x.dtype == np.float32 else -1


@shared_kernel(f"int32[:, ::1], {_INTS}, int32")
def _count_non_zero(start: int, stop: int, out: HostArray, x: HostArray, bits: int) -> None:
    for unit in range(start, stop):
        item, block = divmod(unit, out.shape[1])
        values, count = x[item, block * NON_ZERO_BLOCK : (block + 1) * NON_ZERO_BLOCK], 0
        for at in range(len(values)):
            count += values[at] & bits != 0
        out[item, block] = count


def non_zero_counts(device: Device, out: HostArray, x: HostArray) -> None:
    """Run the stage `non_zero_counts`."""
    _count_non_zero(device.threads, out.size, x.size, out, *_as_bits(x))


@shared_kernel(f"int32[:, :, ::1], {_INTS}, int32, {_INTS}, int64[::1]")
def _list_non_zero(
    start: int, stop: int, out: HostArray, x: HostArray, bits: int, ends: HostArray, sizes: HostArray
) -> None:
    width, columns = sizes[-1], np.empty(NON_ZERO_BLOCK, np.int32)
    for unit in range(start, stop):
        item, block = divmod(unit, ends.shape[1])
        first, last = block * NON_ZERO_BLOCK, min((block + 1) * NON_ZERO_BLOCK, x.shape[1])
        place, values = ends[item, block - 1] if block else 0, x[item % len(x)]
        for axis in range(len(sizes)):
            out[item, axis, max(first, ends[item, -1]) : last] = -1
        for row in range(first // width, (last - 1) // width + 1):
            count, rest = 0, row
            for at in range(max(first, row * width), min(last, (row + 1) * width)):
                columns[np.uint64(count)] = at - row * width
                count += values[np.uint64(at)] & bits != 0
            for at in range(count):
                out[item, -1, np.uint64(place + at)] = columns[at]
            for axis in range(len(sizes) - 2 if count else -1, -1, -1):
                out[item, axis, place : place + count] = rest % sizes[axis]
                rest //= sizes[axis]
            place += count


def non_zero_indices(device: Device, out: HostArray, x: HostArray, ends: HostArray) -> None:
    """Run the stage `non_zero_indices`."""
    _list_non_zero(device.threads, ends.size, out.size, out, *_as_bits(x), ends, np.array(x.shape[1:], np.int64))


@functools.cache
def _scatterer(dtype: str, reduction: str, single: bool) -> SharedKernel:
    adds, multiplies = reduction == "ADD", reduction == "MUL"

    def scatter(start: int, stop: int, out: HostArray, targets: HostArray, updates: HostArray, width: int) -> None:
        width = 1 if single else width
        for item in range(start, stop):
            values, places, new = out[item], targets[item % len(targets)], updates[item % len(updates)]
            for update in range(len(places)):
                for at in range(width if places[update] >= 0 else 0):
                    place, value = np.uint64(places[update] * width + at), new[np.uint64(update * width + at)]
                    if adds:
                        values[place] += value
                    elif multiplies:
                        values[place] *= value
                    else:
                        values[place] = value

    types = f"{dtype}[:, ::1], {_INTS}, Array({dtype}, 2, 'C', readonly=True), int64"
    return SharedKernel(scatter, types, dtype, reduction, single)


def scatter(
    device: Device,
    out: HostArray,
    x: HostArray,
    targets: HostArray,
    updates: HostArray,
    reduction: ScatterReductionMode,
) -> None:
    """Run the stage `scatter`, applying the updates in order."""
    out[...] = x
    out, targets, updates = (array.reshape(len(array), -1) for array in (out, targets, updates))
    width = updates.shape[1] // targets.shape[1]
    run = _scatterer(x.dtype.name, reduction.name, width == 1)
    run(device.threads, len(out), updates.size, out, targets, updates, width)


def id_stats(device: Device, out: HostArray, x: HostArray, ids: HostArray) -> None:
    """Run `id_stats`, in one pass over the runs of equal ids in each row."""
    _scan_runs(out, x, ids)


@kernel(f"void(int32[:, :, ::1], Array(int32, 3, 'C', readonly=True), {_INTS})")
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


KERNELS = by_name(ranking, suppress, non_zero_counts, non_zero_indices, scatter, id_stats)
