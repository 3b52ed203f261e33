"""The GPU kernels that work along one axis of a tensor seen as (outer, length, inner).

A team of threads takes one segment of one line. Teams and segments depend on the line alone, so the size of a batch
never changes the order of a sum.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gtpipe._integers import ceil_div
from gtpipe.sentis.device import Device, DeviceArray, around_axes, by_name
from gtpipe.sentis.gpu.printer import BLOCK, C_TYPES
from gtpipe.sentis.gpu.runtime import configured, for_each_item, item_step, launch, power_of_two
from gtpipe.sentis.ops.reductions import identity
from gtpipe.sentis.products import Sizes

_SEGMENT_ALONG, _SEGMENT_ACROSS, _SCANNED_SEGMENT = 16384, 256, 2048
_WARP, _LARGEST_BLOCK, _MOST_KEPT = 32, 1024, 32

# A team's threads are STRIDE apart. Threads past the last team repeat its work, since all must reach the barriers.
_TEAMS = """
template <class V> __device__ V partners(V value, int distance) {
    if (distance < 32) return __shfl_xor_sync(~0u, value, distance);
    __shared__ V exchange[BLOCK];
    __syncthreads();
    exchange[threadIdx.x] = value;
    __syncthreads();
    return exchange[threadIdx.x ^ distance];
}
#define OVER_TEAM _Pragma("unroll") for (int distance = STRIDE; distance < STRIDE * TEAM; distance *= 2)
// A thread keeps its values in registers if they are few, and else reads them again in each pass.
#if KEPT
#define KEEP(V) V kept[KEPT]; \\
    _Pragma("unroll") for (int n = 0; n < KEPT; ++n) kept[n] = x[base + min(member + n * TEAM, count - 1) * inner]
#define OVER_SEGMENT(...) _Pragma("unroll") for (int n = 0, at = member; n < KEPT; ++n, at += TEAM) \\
    if (at < count) { auto& value = kept[n]; __VA_ARGS__; }
#else
#define KEEP(V)
#define OVER_SEGMENT(...) _Pragma("unroll 8") for (int at = member; at < count; at += TEAM) \\
    { auto value = x[base + at * inner]; __VA_ARGS__; }
#endif
#define ADD_UP(total) OVER_TEAM total += partners(total, distance)
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(BLOCK) kernel( \\
    long long teams, long long length, long long columns, long long segment, long long segments, __VA_ARGS__)
#define FIND_SEGMENT \\
    const int member = threadIdx.x / STRIDE % TEAM, seat = STRIDE == 1 ? threadIdx.x / TEAM : threadIdx.x % STRIDE; \\
    const long long team = min((long long)blockIdx.x * (BLOCK / TEAM) + seat, teams - 1); \\
    const long long inner = STRIDE == 1 ? 1 : columns, row = team / inner, outer = row / segments; \\
    const long long first = (row - outer * segments) * segment; \\
    const long long base = (outer * length + first) * inner + (team - row * inner); \\
    const int count = min(segment, length - first)
"""

RANK_CODE = """
__device__ int rank_key(int x) { return LARGEST ? x : ~x; }
__device__ int rank_key(float x) {
    int bits = x == x ? __float_as_int((LARGEST ? x : -x) + 0.0f) : (int)0xFF800000;
    return bits ^ (bits >> 31 & 0x7FFFFFFF);
}
// Higher for a better value, and among equals for a higher `tie`.
template <class V> __device__ long long rank_code(V x, unsigned tie) { return rank_key(x) * (1LL << 32) + tie; }
"""

_REDUCE = """
KERNEL(OUT* __restrict__ out, const IN* __restrict__ x, double initial, long long divisor) {
    FIND_SEGMENT;
    auto combine = [](TOTAL a, TOTAL b) { return COMBINE; };
    TOTAL total = (START)initial;
    KEEP(IN);
    OVER_SEGMENT(total = combine(total, TERM));
    OVER_TEAM total = combine(total, partners(total, distance));
    if (member == 0) out[team] = RESULT;
}"""
_COMBINE = {"sum": "a + b", "prod": "a * b", "max": "max(a, b)", "min": "min(a, b)"}
_TERMS = {"value": "value", "abs": "(value < 0 ? -(TOTAL)value : (TOTAL)value)", "square": "(TOTAL)value * value"}

# The peaks are counted apart, so that the logarithm of a sum close to 1 keeps its digits.
_SOFTMAX = """
KERNEL(float* __restrict__ out, const float* __restrict__ x) {
    FIND_SEGMENT;
    float peak = __int_as_float(0xFF800000), ones = 0, rest = 0;
    KEEP(float);
    OVER_SEGMENT(peak = max(peak, value));
    OVER_TEAM peak = max(peak, partners(peak, distance));
    OVER_SEGMENT(
        float power = expf(value - peak);
        if (LOGARITHM && power == 1) ones += 1; else rest += power;
        if (!LOGARITHM) value = power
    );
    if (LOGARITHM) ADD_UP(ones);
    ADD_UP(rest);
    float scale = LOGARITHM ? log1pf(ones - 1 + rest) : 1 / rest;
    OVER_SEGMENT(
        out[base + at * inner] = LOGARITHM ? value - peak - scale : (KEPT ? value : expf(value - peak)) * scale
    );
}"""

# Lines of one segment need one launch, which both MEASURES and WRITES. Longer ones pass their sums through `moments`.
_STANDARDIZE = """
KERNEL(float* __restrict__ out, const float* __restrict__ x, const float* __restrict__ s, const float* __restrict__ b,
       double2* moments, long long rows, long long width, long long s_step, long long b_step, double epsilon) {
    FIND_SEGMENT;
    double origin = x[outer * length], sum = 0, squares = 0;
    KEEP(float);
    if (MEASURES) {
        OVER_SEGMENT(double offset = value - origin; sum += offset, squares = fma(offset, offset, squares));
    } else for (long long at = outer * segments + member; at < (outer + 1) * segments; at += TEAM) {
        sum += moments[at].x, squares += moments[at].y;
    }
    ADD_UP(sum);
    ADD_UP(squares);
    if (!WRITES) {
        if (member == 0) moments[team] = make_double2(sum, squares);
        return;
    }
    double shift = sum / length;
    float mean = origin + shift, drift = origin + shift - mean;
    float factor = rsqrt(max(squares / length - shift * shift, 0.0) + epsilon);
    long long item = outer / rows, start = BY_CHANNEL ? outer % width : first;
    s += item * s_step + start, b += item * b_step + start;
    OVER_SEGMENT(out[base + at] = (value - mean - drift) * factor * s[at * !BY_CHANNEL] + b[at * !BY_CHANNEL]);
}"""

_CUM_SUM = """
KERNEL(T* __restrict__ out, const T* __restrict__ x, const T* __restrict__ carries) {
    FIND_SEGMENT;
    WIDE carry = segments > 1 ? carries[team] : 0;
    #pragma unroll 4
    for (int done = 0; done < min(segment, length); done += TEAM) {
        bool inside = done + member < count;
        long long place = base + (REVERSE ? count - 1 - done - member : done + member) * inner;
        T value = inside ? x[place] : 0, total = value, before = 0;
        OVER_TEAM {
            T other = partners(total, distance);
            if (threadIdx.x & distance) before += other;
            total += other;
        }
        if (inside) out[place] = carry + (EXCLUSIVE ? before : before + value);
        carry += total;
    }
}"""


@functools.lru_cache(1024)
def _plan(source: str, shape: Sizes, segment: int, largest_team: int) -> tuple[str, int, Sizes, int]:
    """Choose the teams. Return the source, the number of threads, the kernel's first arguments and the block size."""
    outer, length, inner = shape
    count, segments = min(segment, length), ceil_div(length, segment)
    team, seats = power_of_two(ceil_div(count, _MOST_KEPT)), 1 if inner == 1 else _WARP
    if inner == 1:  # neighbouring threads should read neighbouring values
        team = max(team, min(power_of_two(count // 4), _WARP))
    team = min(team, largest_team, _LARGEST_BLOCK // seats)
    block, kept, teams = max(BLOCK, team * seats), ceil_div(count, 4 * team) * 4, outer * segments * inner
    layout = {"TEAM": team, "BLOCK": block, "STRIDE": 1 if inner == 1 else block // team}
    source = configured(_TEAMS + source, KEPT=kept if kept <= _MOST_KEPT else 0, **layout)
    return source, teams * team, (teams, length, inner, segment, segments), block


def _launch(source: str, shape: Sizes, segment: int, *arguments: Any, largest_team: int = _LARGEST_BLOCK) -> None:
    source, threads, sizes, block = _plan(source, shape, segment, largest_team)
    launch(source, threads, sizes + arguments, block)


def _segment(inner: int) -> int:
    return _SEGMENT_ALONG if inner == 1 else _SEGMENT_ACROSS


@functools.cache
def _reducer(dtype: np.dtype[Any], combine: str, term: str, mean: bool) -> str:
    """Return the source of a reduction."""
    # Signed overflow is undefined in C++, so sums and products of ints go through unsigned.
    stored = C_TYPES[dtype]
    total = "unsigned" if stored == "int" and combine in ("sum", "prod") else stored
    formulas = {"COMBINE": _COMBINE[combine], "TERM": _TERMS[term], "RESULT": "total / divisor" if mean else "total"}
    return configured(_REDUCE, IN=stored, OUT=stored, START=stored, TOTAL=total, **formulas)


def reduce(
    device: Device,
    out: DeviceArray,
    x: DeviceArray,
    start: int,
    stop: int,
    kept: Sequence[int],
    combine: str,
    term: str,
    mean: bool,
) -> None:
    """Run the stage `reduce`. Segments of a line are reduced to totals, again and again until one is left."""
    outer, length, inner = around_axes(x.shape, start, stop)
    segment, initial, divisor = _segment(inner), identity(combine, x.dtype), length
    while x is not out:
        segments = ceil_div(length, segment)
        totals = out if segments == 1 else device.empty((outer, segments, inner), x.dtype)
        source = _reducer(x.dtype, combine, term, mean and segments == 1)
        _launch(source, (outer, length, inner), segment, totals, x, float(initial), divisor)
        x, length, term = totals, segments, "value"


@functools.cache
def _chooser(dtype: np.dtype[Any], largest: bool, last: bool, finishes: bool) -> str:
    """Return the source of a reduction to the highest rank code, or if it `finishes` to that code's index."""
    flip = "" if last else "~"
    return configured(
        RANK_CODE + _REDUCE,
        LARGEST=largest,
        IN=C_TYPES[dtype],
        OUT="int" if finishes else "long long",
        START="long long",
        TOTAL="long long",
        COMBINE=_COMBINE["max"],
        TERM="value" if dtype == np.int64 else f"rank_code(value, {flip}(first + at))",
        RESULT=f"{flip}total" if finishes else "total",
    )


def best_index(
    device: Device, out: DeviceArray, x: DeviceArray, axis: int, keepdim: bool, largest: bool, last: bool
) -> None:
    """Run the stage `best_index`, as a reduction over rank codes."""
    outer, length, inner = around_axes(x.shape, axis)
    while x is not out:
        segments = ceil_div(length, _segment(inner))
        codes = out if segments == 1 else device.empty((outer, segments, inner), np.dtype(np.int64))
        source = _chooser(x.dtype, largest, last, segments == 1)
        _launch(source, (outer, length, inner), _segment(inner), codes, x, -(2.0**63), 1)
        x, length = codes, segments


def softmax(device: Device, out: DeviceArray, x: DeviceArray, axis: int, logarithm: bool = False) -> None:
    """Run `softmax`, or `log_softmax`."""
    shape = around_axes(x.shape, axis)
    _launch(configured(_SOFTMAX, LOGARITHM=logarithm), shape, shape[1], out, x)


def standardize(
    device: Device, out: DeviceArray, x: DeviceArray, s: DeviceArray, b: DeviceArray, epsilon: float, by_channel: bool
) -> None:
    """Run the stage `standardize`."""
    length = math.prod(x.shape[3:]) if by_channel else x.shape[-1]
    lines, segments, width = out.size // length, ceil_div(length, _SEGMENT_ALONG), s.shape[1]
    x = for_each_item(x, out)
    moments = out if segments == 1 else device.empty((lines, segments, 2), np.dtype(np.float64))
    arguments = out, x, s, b, moments, lines // len(out), width, item_step(s, width), item_step(b, width), epsilon
    for measures, writes in [(True, True)] if segments == 1 else [(True, False), (False, True)]:
        source = configured(_STANDARDIZE, MEASURES=measures, WRITES=writes, BY_CHANNEL=by_channel)
        _launch(source, (lines, length, 1), _SEGMENT_ALONG, *arguments)


def cum_sum(device: Device, out: DeviceArray, x: DeviceArray, axis: int, reverse: bool, exclusive: bool) -> None:
    """Run `cum_sum`. Each segment of a long line starts from the scanned totals of those before it."""
    shape = around_axes(x.shape, axis)
    outer, length, inner = shape
    carries = x
    if length > _SCANNED_SEGMENT:
        totals, carries = (device.empty((outer, ceil_div(length, _SCANNED_SEGMENT), inner), x.dtype) for _ in range(2))
        source = _reducer(x.dtype, "sum", "value", False)
        _launch(source, shape, _SCANNED_SEGMENT, totals, x, 0.0, 1)
        cum_sum(device, carries, totals, 0, reverse, True)
    value, wide = ("float", "double") if x.dtype == np.float32 else ("unsigned", "unsigned")
    source = configured(_CUM_SUM, T=value, WIDE=wide, REVERSE=reverse, EXCLUSIVE=exclusive)
    _launch(source, shape, _SCANNED_SEGMENT, out, x, carries, largest_team=_WARP if inner == 1 else 1)


KERNELS = by_name(reduce, softmax, standardize, best_index, cum_sum)
KERNELS["log_softmax"] = functools.partial(softmax, logarithm=True)
