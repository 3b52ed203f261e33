"""The tile codec of docs/reference/format.md in plain NumPy. It shares no code with gtpipe, and is slow."""

import numpy as np
import xxhash

WIDTH, HEIGHT = 256, 32
ENTRY = np.dtype([("start", "<u4"), ("length", "<u4"), ("checksum", "<u8")])


class DamagedError(Exception):
    pass


def encode(image):
    """Return the cell of an image of shape (height, width, channels), and the checksum for the index."""
    image = image.view(f"u{image.itemsize}")
    tiles = [encode_tile(image[place]) for place in places(image.shape)]
    table_size = aligned(len(tiles) * ENTRY.itemsize)
    starts = np.cumsum([table_size, *map(len, tiles)])
    entries = [(start, len(tile), xxhash.xxh64_intdigest(tile)) for start, tile in zip(starts, tiles, strict=False)]
    table = np.array(entries, ENTRY).tobytes().ljust(table_size, b"\0")
    return np.frombuffer(b"".join([table, *tiles]), np.uint8), xxhash.xxh64_intdigest(table)


def decode(cell, shape, dtype):
    """Return the image of a cell. This looks at no checksum."""
    image = np.empty(shape, f"u{np.dtype(dtype).itemsize}")
    table = np.frombuffer(cell, ENTRY, len(places(shape)))
    for place, (start, length, _) in zip(places(shape), table.tolist(), strict=True):
        if start % 32 or start < table.nbytes or start + length > len(cell) or not length:
            raise DamagedError
        decode_tile(np.frombuffer(cell, np.uint8, length, start), image[place])
    return image.view(dtype)


def places(shape):
    return [np.s_[y : y + HEIGHT, x : x + WIDTH] for y in range(0, shape[0], HEIGHT) for x in range(0, shape[1], WIDTH)]


def aligned(size):
    return size + -size % 32


def encode_tile(pixels):
    height, width, channels = pixels.shape
    size, bits = pixels.itemsize, int(np.bitwise_or.reduce(pixels, None))
    shift = (bits & -bits).bit_length() - 1 if bits and size > 1 else 0
    values = pixels >> shift
    if size == 1 and channels >= 3:
        values[..., [0, 2]] -= values[..., [1]]
    for axis in 0, 1:
        values = np.diff(values, axis=axis, prepend=values.dtype.type(0))
    signed = values.view(f"i{size}")
    residuals = np.zeros((HEIGHT, WIDTH, channels), signed.dtype)
    residuals[:height, :width] = (signed << 1) ^ (signed >> 8 * size - 1)
    data, parts = residuals.view(np.uint8).transpose(0, 2, 1).reshape(-1), []
    for _ in range(3):
        data, packed = pack(data)
        parts.insert(0, packed)
    tile = b"".join([bytes([shift]), data, *parts])
    return tile.ljust(aligned(len(tile) + 8), b"\0")


def decode_tile(tile, out):
    height, width, channels = out.shape
    size, shift = out.itemsize, int(tile[0])
    end = 1 + 16 * channels * size
    data = tile[1:end]
    for _ in range(3):
        start, end = end, end + int(data.sum())
        if end + 8 > len(tile) or data.max() > 8:
            raise DamagedError
        data = unpack(data, tile[start:end])
    if len(tile) != aligned(end + 8) or shift >= (8 * size if size > 1 else 1):
        raise DamagedError
    residuals = data.reshape(HEIGHT, -1, WIDTH).transpose(0, 2, 1).copy().view(out.dtype)[:height, :width]
    values = (residuals >> 1) ^ -(residuals & 1)
    values = values.cumsum(0, out.dtype).cumsum(1, out.dtype)
    if size == 1 and channels >= 3:
        values[..., [0, 2]] += values[..., [1]]
    out[...] = values << shift


def pack(data):
    """Return the width of each group of 8 bytes, and the groups' bit planes, end to end."""
    planes = transposed(data.reshape(-1, 8))
    widths = ((planes != 0) * np.arange(1, 9)).max(axis=1)
    return widths.astype(np.uint8), planes[np.arange(8) < widths[:, None]]


def unpack(widths, packed):
    planes = np.zeros((len(widths), 8), np.uint8)
    planes[np.arange(8) < widths[:, None]] = packed
    return transposed(planes).reshape(-1)


def transposed(groups):
    """Bit i of byte j becomes bit j of byte i."""
    bits = np.unpackbits(groups[:, :, None], axis=2, bitorder="little")
    return np.packbits(bits, axis=1, bitorder="little")[:, 0]
