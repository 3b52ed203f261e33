"""The tile codec as CUDA kernels. A block is one warp and takes one tile; each lane has 8 pixels of every row.

docs/reference/format.md describes the bytes.
"""

from gtpipe.perception.codecs.tile_format import Grid
from gtpipe.sentis.device import DeviceArray
from gtpipe.sentis.gpu.runtime import configured, launch

_WARP = 32
_ELEMENTS = {1: "unsigned char", 2: "unsigned short", 4: "unsigned"}

JOB_FIELDS = 9
CELL, CELL_LENGTH, TARGET, TOP, BOTTOM, LEFT, RIGHT, PAIRS, PAIR_COUNT = range(JOB_FIELDS)
"""The columns of the table that tells the decoder of each tensor. `struct Job` says what they mean."""
DAMAGED, REFUSED_ID = range(2)
"""The columns of the flags that the decoder sets."""

_COMMON = """
typedef unsigned char u8;
typedef unsigned long long u64;
constexpr int TILE_WIDTH = 256, TILE_HEIGHT = 32, ALIGNMENT = 32, SLACK = 8, ENTRY_SIZE = 16;
constexpr int PLANES = CHANNELS * sizeof(T), BITS = 8 * sizeof(T);
constexpr int WIDTHS = TILE_WIDTH * TILE_HEIGHT * PLANES / 8, HEADER = 1 + WIDTHS / 64;
constexpr bool SUBTRACTS_GREEN = sizeof(T) == 1 && CHANNELS >= 3;
constexpr unsigned WARP = ~0u;

// Where this block's tile lies.
struct Place {
    int tiles, item, number, top, left, rows, columns;
    long long row_size;
    __device__ Place(int height, int width) {
        int across = (width - 1) / TILE_WIDTH + 1;
        tiles = across * ((height - 1) / TILE_HEIGHT + 1);
        item = blockIdx.x / tiles, number = blockIdx.x % tiles;
        top = number / across * TILE_HEIGHT, left = number % across * TILE_WIDTH;
        rows = min(height - top, TILE_HEIGHT), columns = min(width - left, TILE_WIDTH);
        row_size = (long long)width * PLANES;
    }
    __device__ long long first_byte(long long image, int height) const {
        return (image * height + top) * row_size + (long long)left * PLANES;
    }
};

__device__ int tile_length(int used) { return (used + SLACK + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

// The sum over this lane and those before it.
__device__ unsigned running_sum(unsigned value) {
    #pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        unsigned earlier = __shfl_up_sync(WARP, value, distance);
        if (threadIdx.x >= distance) value += earlier;
    }
    return value;
}

// Bit i of byte j becomes bit j of byte i.
__device__ u64 transposed(u64 bits) {
    u64 swap = (bits ^ bits >> 7) & 0x00AA00AA00AA00AAull;
    bits ^= swap ^ swap << 7;
    swap = (bits ^ bits >> 14) & 0x0000CCCC0000CCCCull;
    bits ^= swap ^ swap << 14;
    swap = (bits ^ bits >> 28) & 0x00000000F0F0F0F0ull;
    return bits ^ swap ^ swap << 28;
}

template <class Word> __device__ bool copy_as(void* to, const void* from, int size) {
    if (((u64)to | (u64)from | size) % sizeof(Word)) return false;
    for (unsigned at = threadIdx.x; at < size / sizeof(Word); at += 32) ((Word*)to)[at] = ((const Word*)from)[at];
    return true;
}

// Rows pass through shared memory, so that the warp reads and writes the image in whole sectors.
__device__ void copy_row(void* to, const void* from, int size) {
    __syncwarp();
    copy_as<uint4>(to, from, size) || copy_as<unsigned>(to, from, size) || copy_as<u8>(to, from, size);
    __syncwarp();
}
"""

_DECODE = """
struct Job {
    long long cell, cell_length;  // in `sent`; the cell starts at a multiple of ALIGNMENT
    long long target;  // which image of the whole array it becomes
    long long top, bottom, left, right;  // the pixels that are needed
    long long pairs, pair_count;  // in `sent`: an old and a new id, sorted, for each id that changes or is refused
};

// Takes groups from a tile, one for each lane at a time. It gives zeros where the tile cannot hold what is asked for.
// It has no branches, so that the loads of a row's channels can be under way together.
struct Reader {
    const u8* tile;
    int length, at;
    bool is_damaged;
    __device__ u64 next(unsigned width) {
        int end = at + running_sum(width), start = end - width;
        at = __shfl_sync(WARP, end, 31);
        is_damaged |= width > 8 || at + SLACK > length;
        bool is_zero = is_damaged || !width;
        const u64* words = (const u64*)tile + (is_zero ? 0 : start / 8);
        u64 wanted = is_zero ? 0 : ~0ull >> 64 - 8 * width;
        int skipped = start % 8 * 8;
        return transposed((words[0] >> skipped | words[1] << 1 << 63 - skipped) & wanted);
    }
    __device__ void unpack(const u8* widths, int count, u64* groups) {
        for (int first = 0; first < count; first += 32) {
            int group = first + threadIdx.x;
            u64 bytes = next(group < count ? widths[group] : 0);
            if (group < count) groups[group] = bytes;
        }
        __syncwarp();
    }
};

// Returns whether an id is refused, which its pair says by keeping it.
__device__ bool renumber(T* ids, int count, const u64* pairs, int pair_count) {
    bool is_refused = false;
    __syncwarp();
    for (int at = threadIdx.x; at < count; at += 32) {
        u64 id = ids[at];
        int low = 0, high = pair_count - 1;
        while (low < high) {
            int middle = (low + high) / 2;
            if (pairs[2 * middle] < id) low = middle + 1; else high = middle;
        }
        if (pairs[2 * low] != id) continue;
        is_refused |= pairs[2 * low + 1] == id;
        ids[at] = pairs[2 * low + 1];
    }
    return is_refused;
}

extern "C" __global__ void __launch_bounds__(32) kernel(
        u8* __restrict__ images, const u8* __restrict__ sent, const Job* __restrict__ jobs, int* flags,
        long long first_target, long long height, long long width) {
    __shared__ u64 widths[WIDTHS / 8];
    __shared__ __align__(16) u64 row[TILE_WIDTH * PLANES / 8];
    const Place place(height, width);
    const Job job = jobs[place.item];
    if (place.top >= job.bottom || place.top + TILE_HEIGHT <= job.top) return;
    if (place.left >= job.right || place.left + TILE_WIDTH <= job.left) return;
    int &is_damaged = flags[2 * place.item], &has_refused_id = flags[2 * place.item + 1];

    long long table_size = (long long)place.tiles * ENTRY_SIZE;
    uint2 entry = table_size <= job.cell_length ? ((const uint2*)(sent + job.cell))[2 * place.number] : uint2{0, 0};
    long long start = entry.x, length = entry.y;
    if ((start | length) % ALIGNMENT || start < table_size || start + length > job.cell_length
            || length < HEADER + SLACK || length > tile_length(HEADER + 8 * (WIDTHS + WIDTHS / 8 + WIDTHS / 64))) {
        is_damaged = 1;
        return;
    }
    Reader reader{sent + job.cell + start, (int)length, HEADER, false};
    for (int at = 128 * threadIdx.x; at < length; at += 128 * 32) asm("prefetch.L2 [%0];" :: "l"(reader.tile + at));
    int shift = reader.tile[0];
    if (shift >= (sizeof(T) > 1 ? BITS : 1)) reader.is_damaged = true, shift = 0;
    reader.unpack(reader.tile + 1, WIDTHS / 64, row);
    reader.unpack((const u8*)row, WIDTHS / 8, widths);

    u8* out = images + place.first_byte(job.target - first_target, height);
    const u8* own_widths = (const u8*)widths + threadIdx.x;
    const u64* pairs = (const u64*)(sent + job.pairs);
    unsigned values[CHANNELS][8] = {};
    // Rows below the image are taken too, since they count for the length.
    for (int y = 0; y < TILE_HEIGHT; ++y) {
        #pragma unroll
        for (int channel = 0; channel < CHANNELS; ++channel) {
            unsigned sums[8] = {}, sum = 0;
            #pragma unroll
            for (int byte = 0; byte < sizeof(T); ++byte) {
                unsigned bits = own_widths[(y * PLANES + channel * sizeof(T) + byte) * 32];
                if (byte > 0 && !__any_sync(WARP, bits)) continue;  // as in most rows of a mask
                u64 plane = reader.next(bits);
                #pragma unroll
                for (int x = 0; x < 8; ++x) sums[x] |= (unsigned)(u8)(plane >> 8 * x) << 8 * byte;
            }
            #pragma unroll
            for (int x = 0; x < 8; ++x) sums[x] = sum += sums[x] >> 1 ^ -(sums[x] & 1);
            unsigned before = running_sum(sum) - sum;
            #pragma unroll
            for (int x = 0; x < 8; ++x) values[channel][x] += before + sums[x];
        }
        if (y >= place.rows) continue;
        u64 words[PLANES] = {};
        #pragma unroll
        for (int at = 0; at < 8 * CHANNELS; ++at) {
            int x = at / CHANNELS, channel = at % CHANNELS;
            unsigned green = SUBTRACTS_GREEN && channel % 2 == 0 ? values[1 % CHANNELS][x] : 0;
            words[at * BITS / 64] |= (u64)(T)(sizeof(T) > 1 ? values[channel][x] << shift : values[channel][x] + green)
                << at * BITS % 64;
        }
        #pragma unroll
        for (int at = 0; at < PLANES; ++at) row[threadIdx.x * PLANES + at] = words[at];
        if (job.pair_count && renumber((T*)row, place.columns * CHANNELS, pairs, job.pair_count)) has_refused_id = 1;
        copy_row(out + y * place.row_size, row, place.columns * PLANES);
    }
    if (reader.is_damaged || tile_length(reader.at) != length) is_damaged = 1;
}"""

_ENCODE = """
// Adds groups to a tile, one for each lane at a time. Without a tile it only counts their bytes.
struct Writer {
    u8* tile;
    int at;
    __device__ u8 add(u64 group) {
        unsigned bits = group | group >> 32;
        bits |= bits >> 16;
        int width = 32 - __clz((bits | bits >> 8) & 255), end = at + running_sum(width);
        u64 planes = transposed(group);
        for (int plane = 0; tile && plane < width; ++plane) tile[end - width + plane] = planes >> 8 * plane;
        at = __shfl_sync(WARP, end, 31);
        return width;
    }
    __device__ void pack(const u64* groups, int count, u8* widths) {
        __syncwarp();
        for (int first = 0; first < count; first += 32) {
            int group = first + threadIdx.x;
            u8 width = add(group < count ? groups[group] : 0);
            if (group < count) widths[group] = width;
        }
        __syncwarp();
    }
};

// The number of low bits that are 0 in all of a tile's elements.
__device__ int common_shift(const u8* pixels, const Place& place) {
    unsigned bits = 0;
    for (int y = 0; sizeof(T) > 1 && y < place.rows; ++y)
        for (int at = threadIdx.x; at < place.columns * CHANNELS; at += 32)
            bits |= ((const T*)(pixels + y * place.row_size))[at];
    for (int distance = 16; distance; distance /= 2) bits |= __shfl_xor_sync(WARP, bits, distance);
    return bits ? __ffs(bits) - 1 : 0;
}

__device__ void pack_residuals(Writer& writer, const u8* pixels, const Place& place, int shift, u8* widths) {
    __shared__ __align__(16) T row[TILE_WIDTH * CHANNELS];
    auto value = [&](int x, int channel) -> T {
        if (x < 0) return 0;
        T green = SUBTRACTS_GREEN && channel % 2 == 0 ? row[x * CHANNELS + 1] : 0;
        return (row[x * CHANNELS + channel] >> shift) - green;
    };
    T slopes_above[CHANNELS][8] = {};
    for (int y = 0; y < TILE_HEIGHT; ++y) {
        if (y < place.rows) copy_row(row, pixels + y * place.row_size, place.columns * PLANES);
        #pragma unroll
        for (int channel = 0; channel < CHANNELS; ++channel) {
            u64 planes[sizeof(T)] = {};
            #pragma unroll
            for (int at = 0; at < 8; ++at) {
                int x = 8 * threadIdx.x + at;
                if (y >= place.rows || x >= place.columns) continue;
                T slope = value(x, channel) - value(x - 1, channel), residual = slope - slopes_above[channel][at];
                T zigzag = residual << 1 ^ -(residual >> BITS - 1);
                slopes_above[channel][at] = slope;
                #pragma unroll
                for (int byte = 0; byte < sizeof(T); ++byte) planes[byte] |= (u64)(u8)(zigzag >> 8 * byte) << 8 * at;
            }
            #pragma unroll
            for (int byte = 0; byte < sizeof(T); ++byte)
                widths[(y * PLANES + channel * sizeof(T) + byte) * 32 + threadIdx.x] = writer.add(planes[byte]);
        }
    }
}

// `places` has a number for each tile. Without `cells` it gets their lengths; with them it gives their starts.
extern "C" __global__ void __launch_bounds__(32) kernel(
        u8* __restrict__ cells, const u8* __restrict__ images, long long* places, long long height, long long width) {
    __shared__ u64 widths[WIDTHS / 8], second_widths[WIDTHS / 64], third_widths[WIDTHS / 512];
    const Place place(height, width);
    const u8* pixels = images + place.first_byte(place.item, height);
    const int shift = common_shift(pixels, place);
    Writer counter{nullptr, HEADER};
    pack_residuals(counter, pixels, place, shift, (u8*)widths);
    counter.pack(widths, WIDTHS / 8, (u8*)second_widths);
    counter.pack(second_widths, WIDTHS / 64, (u8*)third_widths);
    const int length = tile_length(counter.at);
    if (!cells) {
        if (threadIdx.x == 0) places[blockIdx.x] = length;
        return;
    }
    const int entries = (place.tiles + 1) / 2 * 2;  // which fill a multiple of ALIGNMENT
    const long long start = places[blockIdx.x];
    const long long cell = places[blockIdx.x - place.number] - (long long)entries * ENTRY_SIZE;
    Writer writer{cells + start, HEADER};
    if (threadIdx.x == 0) {
        uint4* table = (uint4*)(cells + cell);
        table[place.number] = uint4{(unsigned)(start - cell), (unsigned)length, 0, 0};
        if (place.number == 0 && entries > place.tiles) table[place.tiles] = uint4{0, 0, 0, 0};
        writer.tile[0] = shift;
    }
    writer.pack(second_widths, WIDTHS / 64, writer.tile + 1);
    writer.pack(widths, WIDTHS / 8, (u8*)second_widths);
    pack_residuals(writer, pixels, place, shift, (u8*)widths);
    for (int at = writer.at + threadIdx.x; at < length; at += 32) writer.tile[at] = 0;
}"""
DECODER, ENCODER = _COMMON + _DECODE, _COMMON + _ENCODE


def source_for(kernel: str, grid: Grid) -> str:
    """Return the source of DECODER or ENCODER for the grid's type of pixel."""
    return configured(kernel, T=_ELEMENTS[grid.itemsize], CHANNELS=grid.channels)


def decode(images: DeviceArray, first_target: int, grid: Grid, sent: int, jobs: int, flags: int, count: int) -> None:
    """Queue the decoding of `count` cells into `images`, which starts with the image numbered `first_target`.

    `sent`, `jobs` and `flags` are addresses. The jobs must be right; the cells may hold anything.
    """
    _launch(DECODER, grid, count, images, sent, jobs, flags, first_target)


def measure(images: DeviceArray, grid: Grid, lengths: int) -> None:
    """Queue the writing of each tile's encoded length, as int64, to the address `lengths`."""
    _launch(ENCODER, grid, len(images), 0, images, lengths)


def encode(images: DeviceArray, grid: Grid, starts: int, cells: DeviceArray) -> None:
    """Queue the encoding of each image as a cell, without checksums.

    The address `starts` has the place in `cells` of each tile, as int64. A cell's table goes before its first tile.
    """
    _launch(ENCODER, grid, len(images), cells, images, starts)


def _launch(kernel: str, grid: Grid, count: int, *arguments: object) -> None:
    launch(source_for(kernel, grid), count * grid.tiles * _WARP, (*arguments, grid.height, grid.width), _WARP)
