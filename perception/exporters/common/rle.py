"""Every object's mask in COCO's run-length encoding, from one pass over an id map."""

from collections.abc import Iterable

import numpy as np

from gtpipe._jit import kernel
from gtpipe.perception.model.element_type import Array

# A count is a signed number of up to 35 bits, and takes a character for every five.
_MOST_CHARACTERS = 7


def encode(ids: Array, wanted: Iterable[int]) -> dict[int, tuple[int, str]]:
    """The area and the `counts` string of each wanted id that occurs in an id map."""
    edges, distinct = _edges(ids), np.array(sorted({id_ for id_ in wanted if id_ > 0}), np.int64)
    spans = np.searchsorted(edges, np.stack([distinct, distinct + 1], axis=1) << 32)
    text, areas = np.empty((len(edges) + len(spans)) * _MOST_CHARACTERS, np.uint8), np.zeros_like(distinct)
    _write_counts(edges & 0xFFFFFFFF, ids.size, spans, text, areas)
    found = zip(distinct.tolist(), areas.tolist(), spans.tolist(), strict=True)
    return {id_: (area, str(text.data[first:end], "ascii")) for id_, area, (first, end) in found if area}


def _edges(ids: Array) -> Array:
    """Where each id's runs start and end in COCO's order, column by column. Sorted, as `id << 32 | position`."""
    (height, width), pixels = ids.shape, ids.reshape(-1)
    above = np.flatnonzero(ids[1:] != ids[:-1])
    y, x = np.divmod(above, width)
    # A column goes on from the bottom of the one before it.
    bottoms = np.append(0, ids[-1, :-1])
    columns = np.flatnonzero(ids[0] != bottoms)
    positions = np.append(x * height + y + 1, columns * height)
    ending, starting = np.append(pixels[above], bottoms[columns]), np.append(pixels[above + width], ids[0, columns])
    return np.sort(np.array([ending, starting], np.int64) << 32 | positions, axis=None)


@kernel("void(int64[::1], int64, int64[:, ::1], uint8[::1], int64[::1])")
def _write_counts(edges: Array, size: int, spans: Array, text: Array, areas: Array) -> None:
    """Write the lengths of each object's gaps and runs. Its span in `edges` is replaced by its span in `text`."""
    length = 0
    for slot in range(len(spans)):
        own, first = edges[spans[slot, 0] : spans[slot, 1]], length
        start = last = second_last = 0
        for place in range(len(own) + 1):
            count = (own[place] if place < len(own) else size) - start
            value = count - second_last if place > 2 else count
            start, second_last, last = start + count, last, count
            areas[slot] += count * (place % 2)
            more = True
            while more:
                bits, value = value & 31, value >> 5
                more = value != (-1 if bits & 16 else 0)
                text[length] = 48 + bits + 32 * more
                length += 1
        spans[slot, 0], spans[slot, 1] = first, length
