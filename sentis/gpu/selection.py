"""The GPU kernels that rank, select and scatter, and that of `id_stats`."""

import numpy as np

from gtpipe._integers import ceil_div
from gtpipe.sentis.device import Device, DeviceArray, around_axes, by_name
from gtpipe.sentis.enums import ScatterReductionMode
from gtpipe.sentis.gpu.lines import RANK_CODE
from gtpipe.sentis.gpu.printer import BLOCK, C_TYPES
from gtpipe.sentis.gpu.runtime import configured, for_each_item, item_step, launch, power_of_two
from gtpipe.sentis.ops.selection import NON_ZERO_BLOCK

_SORTED = 2048
_SUPPRESS_BLOCK = 1024

# A block holds SORTED codes, as pieces of CHUNK, and finds each piece's best K with a bitonic network: it sorts runs
# of K in alternate directions, and then keeps the better half of two runs until one is left.
_BEST_OF_PIECES = """
extern "C" __global__ void kernel(OUT* __restrict__ out, const IN* __restrict__ x, long long pieces,
                                  long long per_line, long long length, long long inner, long long k) {
    __shared__ long long codes[SORTED];
    const int seats = SORTED / CHUNK;
    #pragma unroll
    for (int done = 0; done < SORTED; done += BLOCK) {
        int i = done + threadIdx.x;
        long long piece = (long long)blockIdx.x * seats + (CHUNK < BLOCK ? i : done) / CHUNK, line = piece / per_line;
        long long at = piece % per_line * CHUNK + i % CHUNK;
        codes[i] = piece >= pieces || at >= length ? -0x7FFFFFFFFFFFFFFFLL
            : sizeof(IN) == 8 ? (long long)x[line * length + at]
            : rank_code((float)x[(line / inner * length + at) * inner + line % inner], ~at);
    }
    auto merge = [&](int size, int gap, int direction) {
        #pragma unroll
        for (int distance = size / 2; distance; distance /= 2) {
            __syncthreads();
            #pragma unroll
            for (unsigned done = 0; done < SORTED / 2; done += BLOCK) {
                unsigned pair = done + threadIdx.x % BLOCK;
                if (pair >= SORTED / gap * K / 2) break;
                unsigned packed = 2 * pair - (pair & (distance - 1)), i = packed / K * gap + packed % K;
                long long a = codes[i], b = codes[i + distance];
                if ((a < b) == !(i % CHUNK & direction)) codes[i] = b, codes[i + distance] = a;
            }
        }
        __syncthreads();
    };
    __syncthreads();
    #pragma unroll
    for (int size = 2; size <= K; size *= 2) merge(size, K, size);
    #pragma unroll
    for (int gap = 2 * K; gap <= CHUNK; gap *= 2) {
        for (int packed = threadIdx.x; packed < SORTED / gap * K; packed += BLOCK) {
            int i = packed / K * gap + packed % K;
            codes[i] = max(codes[i], codes[i + gap / 2]);
        }
        merge(K, gap, gap);
    }
    for (int packed = threadIdx.x; packed < seats * K; packed += BLOCK) {
        long long piece = (long long)blockIdx.x * seats + packed / K, code = codes[packed / K * CHUNK + packed % K];
        if (piece >= pieces) break;
        if (sizeof(OUT) == 8) out[piece * K + packed % K] = code;
        else if (packed % K < k) out[(piece / inner * k + packed % K) * inner + piece % inner] = ~code;
    }
}"""


def ranking(device: Device, out: DeviceArray, x: DeviceArray, axis: int, k: int | None, largest: bool) -> None:
    """Run the stage `ranking`: keep the best k of each piece of a line until one piece is left, or else sort."""
    outer, length, inner = around_axes(x.shape, axis)
    lines, k = outer * inner, out.shape[axis + 1]
    too_many = length > _SORTED and 2 * k > _SORTED
    while x is not out:
        chunk, best = (1, 1) if too_many else (min(power_of_two(length), _SORTED), power_of_two(k))
        per_line = ceil_div(length, chunk)
        codes = out if per_line == 1 else device.empty((lines, per_line * best), np.dtype(np.int64))
        types = {"IN": C_TYPES[x.dtype], "OUT": C_TYPES[codes.dtype]}
        sizes = {"SORTED": _SORTED, "BLOCK": BLOCK, "CHUNK": chunk, "K": best}
        source = configured(RANK_CODE + _BEST_OF_PIECES, LARGEST=largest, **types, **sizes)
        blocks = ceil_div(lines * per_line * chunk, _SORTED)
        launch(source, blocks * BLOCK, (codes, x, lines * per_line, per_line, length, inner, k))
        x, length = codes, per_line * best
        if too_many:
            codes.sort()
            out.reshape(outer, k, inner)[...] = ~codes[:, ::-1][:, :k].reshape(outer, inner, k).swapaxes(1, 2)
            return


# A block takes an item's boxes 32 at a time. Each warp tests one against those kept, and against the other 31.
_SUPPRESS = """
__device__ bool covers(float4 a, float4 b, float threshold) {
    float overlap = max(min(a.z, b.z) - max(a.x, b.x), 0.0f) * max(min(a.w, b.w) - max(a.y, b.y), 0.0f);
    return overlap > 0 && overlap / ((a.z - a.x) * (a.w - a.y) + (b.z - b.x) * (b.w - b.y) - overlap) > threshold;
}
extern "C" __global__ void __launch_bounds__(1024) kernel(
        int* out, float4* kept, const float* boxes, const float* scores, const int* order, long long total,
        long long boxes_step, long long scores_step, float iou_threshold, float least_score) {
    __shared__ float4 candidates[32];
    __shared__ unsigned rivals[32];
    __shared__ int found;
    long long item = blockIdx.x;
    out += item * total, kept += item * total, boxes += item * boxes_step * 4;
    scores += item * scores_step, order += item * scores_step;
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32, count = 0;
    for (long long first = 0; first < total; first += 32) {
        int box = order[min(first + warp, total - 1)];
        const float* c = boxes + 4LL * box;
        float4 own = make_float4(min(c[0], c[2]), min(c[1], c[3]), max(c[0], c[2]), max(c[1], c[3]));
        bool dropped = first + warp >= total || (least_score == least_score && !(scores[box] > least_score));
        if (lane == 0) candidates[warp] = own;
        if (__syncthreads_or(warp == 0 && dropped)) break;
        for (int at = 0; at < count && !dropped; at += 32)
            dropped = __any_sync(~0u, at + lane < count && covers(kept[at + lane], own, iou_threshold));
        unsigned earlier = __ballot_sync(~0u, lane < warp && covers(candidates[lane], own, iou_threshold));
        if (lane == 0) rivals[warp] = earlier | (unsigned)dropped << warp;
        __syncthreads();
        if (warp == 0) {
            unsigned chosen = 0;
            for (int at = 0; at < 32; ++at) chosen |= (unsigned)!(rivals[at] & (chosen | 1u << at)) << at;
            int place = count + __popc(chosen & ((1u << lane) - 1));
            if (chosen >> lane & 1) kept[place] = candidates[lane], out[place] = order[first + lane];
            if (lane == 0) found = __popc(chosen);
        }
        __syncthreads();
        count += found;
    }
    for (long long at = count + threadIdx.x; at < total; at += blockDim.x) out[at] = -1;
}"""


def suppress(
    device: Device,
    out: DeviceArray,
    boxes: DeviceArray,
    scores: DeviceArray,
    order: DeviceArray,
    iou_threshold: float,
    least_score: float,
) -> None:
    """Run the stage `suppress`."""
    items, total = out.shape
    scores = for_each_item(scores, order)
    kept = device.empty((items, total, 4), boxes.dtype)
    steps = item_step(boxes, total), item_step(order, total)
    thresholds = np.float32(iou_threshold), np.float32(least_score)
    arguments = out, kept, boxes, scores, order, total, *steps, *thresholds
    launch(_SUPPRESS, items * _SUPPRESS_BLOCK, arguments, _SUPPRESS_BLOCK)


# A warp takes a block of values. Without LISTS it counts them, and with it writes their columns and some -1s.
_NON_ZERO = """
struct Sizes { long long of[8]; };
extern "C" __global__ void kernel(int* __restrict__ out, const T* __restrict__ x, const int* __restrict__ ends,
                                  long long warps, long long blocks, long long length, Sizes sizes) {
    long long warp = ((long long)blockIdx.x * blockDim.x + threadIdx.x) / 32;
    if (warp >= warps) return;
    long long item = warp / blocks, first = warp % blocks * VALUES;
    int lane = threadIdx.x % 32, count = LISTS && first ? ends[warp - 1] : 0;
    int inside = min(length - first, (long long)VALUES);
    x += item * length + first;
    // Each lane first notes its own values as bits, so that all loads are under way together.
    unsigned long long own = 0;
    static_assert(VALUES <= 32 * 64, "a lane has 64 bits");
    #pragma unroll 16
    for (int n = 0; n < VALUES / 32; ++n)
        own |= (unsigned long long)((x[min(32 * n + lane, inside - 1)] != 0) & (32 * n + lane < inside)) << n;
    if (!LISTS) {
        count = __popcll(own);
        for (int distance = 16; distance; distance /= 2) count += __shfl_xor_sync(~0u, count, distance);
        if (lane == 0) out[warp] = count;
        return;
    }
    out += item * RANK * length;
    for (unsigned at = first + lane; __any_sync(~0u, own != 0); own >>= 1, at += 32) {
        unsigned marks = __ballot_sync(~0u, own & 1), rest = at;
        if (own & 1) {
            int* place = out + count + __popc(marks & ((1u << lane) - 1));
            #pragma unroll
            for (int axis = RANK - 1; axis; --axis) {
                unsigned quotient = rest / (unsigned)sizes.of[axis];
                place[axis * length] = rest - quotient * (unsigned)sizes.of[axis];
                rest = quotient;
            }
            *place = rest;
        }
        count += __popc(marks);
    }
    int filled = min(max(ends[(item + 1) * blocks - 1] - first, 0LL), (long long)inside);
    for (int axis = 0; axis < RANK; ++axis)
        for (int at = filled + lane; at < inside; at += 32) out[axis * length + first + at] = -1;
}"""
_SIZES = np.dtype([("of", np.int64, 8)])


def _non_zero(out: DeviceArray, x: DeviceArray, ends: DeviceArray, lists: bool) -> None:
    length, rank = x.size // len(x), x.ndim - 1
    source = configured(_NON_ZERO, T=C_TYPES[x.dtype], VALUES=NON_ZERO_BLOCK, RANK=rank, LISTS=lists)
    sizes = np.zeros(1, _SIZES)
    sizes["of"][0, :rank] = x.shape[1:]
    launch(source, 32 * ends.size, (out, x, ends, ends.size, ends.shape[1], length, sizes))


def non_zero_counts(device: Device, out: DeviceArray, x: DeviceArray) -> None:
    """Run the stage `non_zero_counts`."""
    _non_zero(out, x, out, lists=False)


def non_zero_indices(device: Device, out: DeviceArray, x: DeviceArray, ends: DeviceArray) -> None:
    """Run the stage `non_zero_indices`."""
    _non_zero(out, for_each_item(x, out), ends, lists=True)


_SCATTER = """
__device__ float times(float a, float b) { return a * b; }
__device__ int times(int a, int b) { return (unsigned)a * (unsigned)b; }
template <class V> __device__ void multiply(V* place, V factor) {
    for (int seen = *(int*)place, expected = ~seen; seen != expected;) {
        expected = seen;
        V product = times(*(V*)&expected, factor);
        seen = atomicCAS((int*)place, expected, *(int*)&product);
    }
}
extern "C" __global__ void kernel(long long threads, T* out, int* winners, const int* __restrict__ targets,
                                  const T* __restrict__ updates, long long width, long long count, long long slices,
                                  long long targets_step, long long updates_step) {
    long long thread = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (thread >= threads) return;
    long long row = thread / width, column = thread - row * width, item = row / count, update = row - item * count;
    int target = targets[item * targets_step + update];
    if (target < 0) return;
    long long slice = item * slices + target;
    T* place = out + slice * width + column;
    const T* value = updates + (item * updates_step + update) * width + column;
    ACTION;
}"""
_FIND_LAST = "atomicMax(winners + slice, (int)update)"
_ACTIONS = {
    ScatterReductionMode.NONE: "if (winners[slice] == update) *place = *value",
    ScatterReductionMode.ADD: "atomicAdd(place, *value)",
    ScatterReductionMode.MUL: "multiply(place, *value)",
}


def scatter(
    device: Device,
    out: DeviceArray,
    x: DeviceArray,
    targets: DeviceArray,
    updates: DeviceArray,
    reduction: ScatterReductionMode,
) -> None:
    """Run the stage `scatter`. Without a reduction, a first pass finds the last update of each slice."""
    out[...] = x
    count = targets.size // len(targets)
    width = updates.size // len(updates) // count
    slices, winners = x.size // len(x) // width, out

    def run(action: str, width: int) -> None:
        threads = len(out) * count * width
        steps = item_step(targets, count), item_step(updates, count)
        source = configured(_SCATTER, T=C_TYPES[x.dtype], ACTION=action)
        launch(source, threads, (threads, out, winners, targets, updates, width, count, slices, *steps))

    if reduction is ScatterReductionMode.NONE:
        winners = device.arrays.zeros(len(out) * slices, np.int32)
        run(_FIND_LAST, 1)
    run(_ACTIONS[reduction], width)


_STATS_SEGMENT = 16

# Each item has 5 sums for each id, and then `places`: an open-addressed table from an id to 1 + a place of it in `ids`.
_STATS_PROLOGUE = """
extern "C" __global__ void kernel(int* out, int* scratch, const int* x, const int* all_ids, long long blocks,
                                  long long height, long long width, long long count, long long bits,
                                  long long x_step, long long ids_step) {
    long long item = blockIdx.x / (unsigned)blocks;
    const int* ids = all_ids + item * ids_step;
    int *sums = scratch + item * (5 * count + (1 << bits)), *places = sums + 5 * count;
    auto home = [&](int id) { return (unsigned)id * 2654435761u >> (32 - bits); };
    auto next = [&](unsigned slot) { return (slot + 1) & ((1u << bits) - 1); };
    auto sums_of = [&](int id) {
        unsigned slot = home(id);
        while (places[slot] && ids[places[slot] - 1] != id) slot = next(slot);
        return places[slot] ? sums + (places[slot] - 1) * 5LL : nullptr;
    };"""

_STATS_INSERT = f"""{_STATS_PROLOGUE}
    for (long long at = threadIdx.x; at < 5 * count + (1 << bits); at += blockDim.x) sums[at] = 0;
    __syncthreads();
    for (int place = threadIdx.x; place < count; place += blockDim.x)
        for (unsigned slot = home(ids[place]);; slot = next(slot)) {{
            int holder = atomicCAS(places + slot, 0, place + 1);
            if (holder == 0 || ids[holder - 1] == ids[place]) break;
        }}
}}"""

# Every bound is kept as a maximum, so that all start from zero.
_STATS_SCAN = f"""{_STATS_PROLOGUE}
    unsigned segments = (width + {_STATS_SEGMENT - 1}) / {_STATS_SEGMENT};
    unsigned segment = (blockIdx.x - item * blocks) * blockDim.x + threadIdx.x;
    int y = segment / segments, start = segment % segments * {_STATS_SEGMENT};
    if (y >= height) return;
    int stop = min(start + {_STATS_SEGMENT}, (int)width), to_bottom = height - y;
    const int* row = x + item * x_step + y * width;
    for (int end = start + 1; end <= stop; ++end) {{
        if (end < stop && row[end] == row[start]) continue;
        if (int* sum = sums_of(row[start])) {{
            int to_right = width - start;
            atomicAdd(sum, end - start);
            if (sum[1] < to_right) atomicMax(sum + 1, to_right);
            if (sum[2] < to_bottom) atomicMax(sum + 2, to_bottom);
            if (sum[3] < end) atomicMax(sum + 3, end);
            if (sum[4] < y + 1) atomicMax(sum + 4, y + 1);
        }}
        start = end;
    }}
}}"""

_STATS_FINISH = f"""{_STATS_PROLOGUE}
    for (int place = threadIdx.x; place < count; place += blockDim.x) {{
        const int* sum = sums_of(ids[place]);
        int left = sum[0] ? width - sum[1] : 0, top = sum[0] ? height - sum[2] : 0;
        int* stats = out + (item * count + place) * 5;
        stats[0] = sum[0], stats[1] = left, stats[2] = top, stats[3] = sum[3] - left, stats[4] = sum[4] - top;
    }}
}}"""


def id_stats(device: Device, out: DeviceArray, x: DeviceArray, ids: DeviceArray) -> None:
    """Run `id_stats` in three launches: index the ids, scan the pixels, and turn the maxima into boxes."""
    (items, count, _), (height, width) = out.shape, x.shape[1:]
    bits = (4 * count - 1).bit_length()
    scratch = device.empty((items, 5 * count + (1 << bits)), out.dtype)
    sizes = height, width, count, bits, item_step(x, height * width), item_step(ids, count)
    scanning = ceil_div(height * ceil_div(width, _STATS_SEGMENT), BLOCK)
    for source, blocks in (_STATS_INSERT, 1), (_STATS_SCAN, scanning), (_STATS_FINISH, 1):
        launch(source, items * blocks * BLOCK, (out, scratch, x, ids, blocks, *sizes))


KERNELS = by_name(ranking, suppress, non_zero_counts, non_zero_indices, scatter, id_stats)
