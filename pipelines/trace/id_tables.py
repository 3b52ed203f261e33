"""Hash tables of instance ids in which no two collide, so that a pixel finds its id without searching."""

import numpy as np

from gtpipe._jit import kernel
from gtpipe.errors import DataError
from gtpipe.perception.labels.keys import owners_and_ids
from gtpipe.perception.model.element_type import Array

HASH_SHIFT = 2.0**31
"""Added to a hash, which is a signed 32-bit integer, so that it is not negative."""
BUCKET_FACTOR = 0x9E3779B1 - 2**32
"""2**32 over the golden ratio, as an int32. It scatters evenly spaced ids."""
_FEWEST_BITS = 8
_MOST_TRIES = 1 << 16


class IdTables:
    """A table for each of `count` captures, of the ids in these object keys.

    The hash of an id is `int((float32(id * factor) + HASH_SHIFT) * scale)`, where the product wraps around. Unlike a
    remainder, that vectorises. The scale is a power of 2, so every device rounds alike. With `BUCKET_FACTOR`, the hash
    is a place in `factors`, and with the factor found there it is the id's slot. One factor for all ids would need
    a table that grows with the square of their number.
    """

    def __init__(self, keys: Array, count: int) -> None:
        self._owners, ids = owners_and_ids(keys)
        lengths = np.bincount(self._owners, minlength=count)
        bits = max(int(2 * lengths.max(initial=0)).bit_length(), _FEWEST_BITS)
        self.scales = np.full(count, 2.0 ** (bits - 32), np.float32)
        shape = count, (1 << bits) + 1  # rounding can give one slot more
        self.factors, self.ids = np.full(shape, BUCKET_FACTOR, np.int32), np.zeros(shape, np.int32)
        # An empty slot holds 0, except for the slot of 0 itself.
        self.ids[:, 1 << bits - 1] = 1
        self._slots = np.empty(len(keys), np.int64)
        if not _place(self._owners, ids, self.scales, self.factors, self.ids, self._slots):
            raise DataError("Its instance ids cannot be looked up. Number the objects consecutively.")

    def holding(self, values: Array) -> Array:
        """Tables like `ids` with a value for each key in its slot. Of a repeated key's values, the first counts."""
        tables = np.zeros_like(self.ids)
        tables[self._owners[::-1], self._slots[::-1]] = values[::-1]
        return tables


@kernel("boolean(int64[::1], int64[::1], float32[::1], int32[:, ::1], int32[:, ::1], int64[::1])")
def _place(owners: Array, ids: Array, scales: Array, factors: Array, tables: Array, slots: Array) -> bool:
    """Find for each bucket a factor that gives its ids free slots. Says whether all buckets got one."""

    def hashed(id_: int, factor: int, owner: int) -> int:
        return int((np.float32(np.int32(id_ * factor)) + np.float32(HASH_SHIFT)) * scales[owner])

    # The keys of a bucket form a chain.
    firsts, following = np.full(tables.shape, -1), np.full(len(ids), -1)
    for key in range(len(ids)):
        bucket = hashed(ids[key], BUCKET_FACTOR, owners[key])
        following[key], firsts[owners[key], bucket] = firsts[owners[key], bucket], key

    # No factor moves 0, so its slot is kept for it.
    is_taken, slot_of_0 = np.zeros(tables.shape, np.bool_), tables.shape[1] // 2
    for owner in range(len(tables)):
        is_taken[owner, slot_of_0] = True
    for key in range(len(ids)):
        owner = owners[key]
        bucket = hashed(ids[key], BUCKET_FACTOR, owner)
        if firsts[owner, bucket] != key:
            continue
        factor = BUCKET_FACTOR
        for _ in range(_MOST_TRIES):
            # The id 1 must not find the 1 that marks the slot of 0 as empty.
            fits, member = hashed(1, factor, owner) != slot_of_0, key
            while fits and member >= 0:
                slots[member] = hashed(ids[member], factor, owner)
                fits = ids[member] == 0 or not is_taken[owner, slots[member]]
                earlier = key
                while earlier != member:
                    fits = fits and (slots[earlier] != slots[member] or ids[earlier] == ids[member])
                    earlier = following[earlier]
                member = following[member]
            if fits:
                break
            factor = int(np.int32(factor * 1664525 + 1013904222))  # the next odd number of a pseudo-random sequence
        else:
            return False
        factors[owner, bucket], member = factor, key
        while member >= 0:
            is_taken[owner, slots[member]], tables[owner, slots[member]] = True, ids[member]
            member = following[member]
    return True
