"""The CPU kernels that work along one axis of a tensor seen as (outer, length, inner).

Where `inner` is 1, the lanes of a vector run along one line, and are combined at its end. Otherwise each lane has a
line of its own.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import extending  # a submodule by name would deadlock with another thread's import of numba

from gtpipe._integers import ceil_div
from gtpipe.sentis.cpu.lanes import (
    LANES,
    first_lane,
    lane_numbers,
    lanewise,
    prefetch,
    read,
    reduce_lanes,
    splat,
    write,
)
from gtpipe.sentis.cpu.threads import SharedKernel
from gtpipe.sentis.device import Device, around_axes, by_name
from gtpipe.sentis.graph import functions
from gtpipe.sentis.graph.expr import INT_MIN, maximum, where
from gtpipe.sentis.ops.reductions import COMBINE, TERMS, identity
from gtpipe.sentis.ops.selection import rank_key
from gtpipe.sentis.storage import HostArray

# Long lines are summed in segments, which keeps rounding errors small and gives threads something to share.
_SEGMENT_ALONG, _SEGMENT_ACROSS = 4096, 32
_SCANNED_COLUMNS = 1024
# How many values further on to fetch: the processor's own guesses stop at each page, and at each change of pass.
_AHEAD_ALONG, _AHEAD_ACROSS = 1024, 4 * LANES


def _types(out: str, x: str, *others: str) -> str:
    return ", ".join([f"{out}[:, :, ::1]", f"Array({x}, 3, 'C', readonly=True)", *others])


def _run(
    device: Device, kernel: SharedKernel, out: HostArray, x: HostArray, *arguments: Any, segments: int = 1
) -> None:
    kernel(device.threads, len(x) * segments * ceil_div(x.shape[2], LANES), x.size, out, x, *arguments)


@extending.register_jitable  # type: ignore[untyped-decorator]
def _unit(unit: int, length: int, inner: int, segment: int) -> tuple[int, int, int, int, int]:
    """Locate a unit of work: the range of offsets that it reads, the lanes that it uses, and its results' offset."""
    tiles, segments = (inner + LANES - 1) // LANES, (length + segment - 1) // segment
    row, column = unit // tiles, unit % tiles * LANES
    first = row % segments * segment
    begin, count = (row // segments * length + first) * inner + column, min(segment, length - first)
    if inner == 1:
        return begin, begin + count, LANES, LANES, row
    width = min(LANES, inner - column)
    return begin, begin + (count - 1) * inner + width, inner, width, row * inner + column


_combined = lanewise(lambda combine, term, total, x: COMBINE[combine](total, TERMS[term](x)))


@functools.cache
def _reducer(dtype: str, combine: str, term: str) -> SharedKernel:
    def reduce(start: int, stop: int, out: HostArray, x: HostArray, segment: int, initial: float) -> None:
        length, inner = x.shape[1:]
        neutral = splat(initial, LANES)
        for unit in range(start, stop):
            begin, end, step, width, place = _unit(unit, length, inner, segment)
            total = neutral
            for at in range(begin, end, step):
                if inner == 1:
                    prefetch(x, at + _AHEAD_ALONG)
                total = _combined(combine, term, total, read(x, at, min(width, end - at), neutral))
            if inner == 1:
                total, width = reduce_lanes(combine, total), 1
            write(out, place, width, total)

    return SharedKernel(reduce, _types(dtype, dtype, "int64", dtype), dtype, combine, term)


def reduce(
    device: Device,
    out: HostArray,
    x: HostArray,
    start: int,
    stop: int,
    kept: Sequence[int],
    combine: str,
    term: str,
    mean: bool,
) -> None:
    """Run the stage `reduce`. Segments of a line are reduced to totals, again and again until one is left."""
    outer, length, inner = around_axes(x.shape, start, stop)
    x, segments = x.reshape(outer, length, inner), 0
    segment = _SEGMENT_ALONG if inner == 1 else _SEGMENT_ACROSS
    initial = x.dtype.type(identity(combine, x.dtype))
    while segments != 1:
        segments = ceil_div(x.shape[1], segment)
        totals = out.reshape(outer, 1, inner) if segments == 1 else device.empty((outer, segments, inner), x.dtype)
        _run(device, _reducer(x.dtype.name, combine, term), totals, x, segment, initial, segments=segments)
        x, term = totals, "value"
    if mean:
        out /= length


_larger = lanewise(maximum)
_sum = lanewise(lambda a, b: a + b)
_difference = lanewise(lambda a, b: a - b)
_product = lanewise(lambda a, b: a * b)
_reciprocal = lanewise(lambda x: 1.0 / x)
_exp_of_first = lanewise(lambda x, lane, count: where(lane < count, functions.exp(x), 0.0))
_sum_but_ones = lanewise(lambda total, x: total + where(x.eq(1.0), 0.0, x))
_count_ones = lanewise(lambda count, x: count + where(x.eq(1.0), 1.0, 0.0))
_log_of_sum = lanewise(lambda ones, rest: functions.log1p(ones - 1.0 + rest))


@functools.cache
def _softmax() -> SharedKernel:
    def softmax(start: int, stop: int, out: HostArray, x: HostArray, logarithm: bool) -> None:
        length, inner = x.shape[1:]
        zero, lowest = splat(0.0, LANES), splat(-math.inf, LANES)
        ahead = _AHEAD_ALONG if inner == 1 else _AHEAD_ACROSS
        for unit in range(start, stop):
            begin, end, step, width, _ = _unit(unit, length, inner, length)
            peak = lowest
            for at in range(begin, end, step):
                peak = _larger(peak, read(x, at, min(width, end - at), lowest))
            if inner == 1:
                peak = reduce_lanes("max", peak)
            # The peaks are counted apart, so that the logarithm of a sum close to 1 keeps its digits.
            ones = rest = zero
            for at in range(begin, end, step):
                prefetch(x, at + ahead)
                prefetch(out, at + ahead)
                count = min(width, end - at)
                power = _exp_of_first(_difference(read(x, at, count, peak), peak), lane_numbers(), count)
                if logarithm:
                    ones, rest = _count_ones(ones, power), _sum_but_ones(rest, power)
                else:
                    rest = _sum(rest, power)
                    write(out, at, count, power)
            if inner == 1:
                ones, rest = reduce_lanes("sum", ones), reduce_lanes("sum", rest)
            if logarithm:
                shift = _log_of_sum(ones, rest)
                for at in range(begin, end, step):
                    count = min(width, end - at)
                    write(out, at, count, _difference(_difference(read(x, at, count, zero), peak), shift))
            else:
                factor = _reciprocal(rest)
                for at in range(begin, end, step):
                    count = min(width, end - at)
                    write(out, at, count, _product(read(out, at, count, zero), factor))

    return SharedKernel(softmax, _types("float32", "float32", "boolean"))


def softmax(device: Device, out: HostArray, x: HostArray, axis: int, logarithm: bool = False) -> None:
    """Run `softmax`, or `log_softmax`."""
    shape = around_axes(x.shape, axis)
    _run(device, _softmax(), out.reshape(shape), x.reshape(shape), logarithm)


_sum_of_squares = lanewise(lambda total, x: functions.fma(x, x, total))
_rescaled = lanewise(lambda x, mean, drift, factor, s, b: (x - mean - drift) * factor * s + b)


@functools.cache
def _standardize() -> SharedKernel:
    def standardize(
        start: int, stop: int, out: HostArray, x: HostArray, s: HostArray, b: HostArray, epsilon: float, channels: int
    ) -> None:
        rows, length = x.shape[1:]
        zero = splat(0.0, LANES)
        for line in range(start, stop):
            item, row = line // rows, line % rows
            begin, target = (item % len(x) * rows + row) * length, line * length
            # The first round finds the mean as nearly as a float32 can say it. The second measures from there.
            mean, drift, squares = np.float32(0), 0.0, 0.0
            for _ in range(2):
                mean, drift, squares = np.float32(mean + drift), 0.0, 0.0
                centre = splat(mean, LANES)
                for first in range(0, length, _SEGMENT_ALONG):
                    total = total_squares = zero
                    for at in range(first, min(first + _SEGMENT_ALONG, length), LANES):
                        offset = _difference(read(x, begin + at, length - at, centre), centre)
                        total, total_squares = _sum(total, offset), _sum_of_squares(total_squares, offset)
                    drift += first_lane(reduce_lanes("sum", total)) / length
                    squares += first_lane(reduce_lanes("sum", total_squares)) / length
            factor = 1 / math.sqrt(max(squares - drift * drift, 0.0) + epsilon)
            s_at, b_at = item % len(s) * s.shape[1], item % len(b) * b.shape[1]
            channel = row % channels if channels else 0
            scale, bias = splat(s[item % len(s), channel], LANES), splat(b[item % len(b), channel], LANES)
            for at in range(0, length, LANES):
                count = length - at
                if not channels:
                    scale, bias = read(s, s_at + at, count, zero), read(b, b_at + at, count, zero)
                value = read(x, begin + at, count, zero)
                write(out, target + at, count, _rescaled(value, mean, drift, factor, scale, bias))

    vectors = "Array(float32, 2, 'C', readonly=True)"
    return SharedKernel(standardize, _types("float32", "float32", vectors, vectors, "float64", "int64"))


def standardize(
    device: Device, out: HostArray, x: HostArray, s: HostArray, b: HostArray, epsilon: float, by_channel: bool
) -> None:
    """Run the stage `standardize`."""
    length = math.prod(x.shape[3:]) if by_channel else x.shape[-1]
    out, x = out.reshape(len(out), -1, length), x.reshape(len(x), -1, length)
    channels = s.shape[1] if by_channel else 0
    _standardize()(device.threads, out.size // length, out.size, out, x, s, b, epsilon, channels)


_key = lanewise(rank_key)
_if_better = lanewise(
    lambda key, best, index, length, last, new, old: where(
        ((key > best) | (last & key.eq(best))) & (index < length), new, old
    )
)
_tie_breaker = lanewise(lambda best, top, place, last: where(best.eq(top), where(last, place, -place), INT_MIN))
_absolute = lanewise(functions.absolute)


@functools.cache
def _best_index(dtype: str) -> SharedKernel:
    def best_index(start: int, stop: int, out: HostArray, x: HostArray, largest: bool, last: bool) -> None:
        length, inner = x.shape[1:]
        anything = splat(x[0, 0, 0], LANES)
        for unit in range(start, stop):
            begin, end, step, width, place = _unit(unit, length, inner, length)
            best, chosen = splat(INT_MIN, LANES), splat(0, LANES)
            index, advance = (lane_numbers(), LANES) if inner == 1 else (chosen, 1)
            for at in range(begin, end, step):
                key = _key(read(x, at, min(width, end - at), anything), largest)
                chosen = _if_better(key, best, index, length, last, index, chosen)
                best = _if_better(key, best, index, length, last, key, best)
                index = _sum(index, advance)
            if inner == 1:
                top = reduce_lanes("max", best)
                chosen, width = _absolute(reduce_lanes("max", _tie_breaker(best, top, chosen, last))), 1
            write(out, place, width, chosen)

    return SharedKernel(best_index, _types("int32", dtype, "boolean", "boolean"), dtype)


def best_index(
    device: Device, out: HostArray, x: HostArray, axis: int, keepdim: bool, largest: bool, last: bool
) -> None:
    """Run the stage `best_index`."""
    x = x.reshape(around_axes(x.shape, axis))
    _run(device, _best_index(x.dtype.name), out.reshape(len(x), 1, -1), x, largest, last)


@functools.cache
def _cum_sum(dtype: str) -> SharedKernel:
    wide = np.float64 if dtype == "float32" else np.int64

    def cum_sum(start: int, stop: int, out: HostArray, x: HostArray, reverse: bool, exclusive: bool) -> None:
        length, inner = x.shape[1:]
        tiles = (inner + _SCANNED_COLUMNS - 1) // _SCANNED_COLUMNS
        totals = np.empty(_SCANNED_COLUMNS, wide)
        for unit in range(start, stop):
            outer, left = unit // tiles, unit % tiles * _SCANNED_COLUMNS
            if inner == 1:
                line, running = x[outer, :, 0], out[outer, :, 0]
                total: Any = wide(0)
                for count in range(length):
                    place = np.uint64(length - 1 - count if reverse else count)
                    before, total = total, total + line[place]
                    running[place] = before if exclusive else total
                continue
            totals[: min(_SCANNED_COLUMNS, inner)] = 0
            for count in range(length):
                at = length - 1 - count if reverse else count
                values, sums = x[outer, at, left : left + _SCANNED_COLUMNS], out[outer, at, left:]
                for column in range(len(values)):
                    before = totals[column]
                    totals[column] = after = before + values[column]
                    sums[column] = before if exclusive else after

    return SharedKernel(cum_sum, _types(dtype, dtype, "boolean", "boolean"), dtype)


def cum_sum(device: Device, out: HostArray, x: HostArray, axis: int, reverse: bool, exclusive: bool) -> None:
    """Run `cum_sum`, with running totals of 64 bits."""
    shape = around_axes(x.shape, axis)
    outer, _, inner = shape
    units = outer * ceil_div(inner, _SCANNED_COLUMNS)
    _cum_sum(x.dtype.name)(device.threads, units, x.size, out.reshape(shape), x.reshape(shape), reverse, exclusive)


KERNELS = by_name(reduce, softmax, standardize, best_index, cum_sum)
KERNELS["log_softmax"] = functools.partial(softmax, logarithm=True)
