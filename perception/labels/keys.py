"""Object keys: one number for each pair of a capture's row and an instance id. Labels are joined by them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.values import arrow_view

_ID_BITS = 32
# A table with a slot for every possible key may have this many slots for each key, and some more.
_SPARSEST_TABLE, _SMALL_TABLE = 32, 1 << 16


def object_keys(owners: Array, ids: Array) -> Array:
    """The key of each pair of a row and an id."""
    keys: Array = (owners << _ID_BITS) + ids.astype(np.int64, copy=False)
    return keys


def owners_and_ids(keys: Array) -> tuple[Array, Array]:
    """The inverse of `object_keys`."""
    owners = (keys + (1 << _ID_BITS - 1)) >> _ID_BITS  # a negative id has borrowed from its owner
    return owners, keys - (owners << _ID_BITS)


def first_places(keys: Array, wanted: Array) -> Array:
    """Where each of the `wanted` keys first stands among `keys`, or -1."""
    if not (dense := _slots(keys, wanted)):
        return np.asarray(pc.index_in(_in_arrow(wanted), _in_arrow(keys)).fill_null(pa.scalar(-1, pa.int32())))
    own, wanted_slots, size = dense
    table = np.full(size, -1, np.int32)
    table[own[::-1]] = np.arange(len(keys) - 1, -1, -1, dtype=np.int32)
    return table.take(wanted_slots)


def is_among(keys: Array, others: Array) -> Array:
    """For each key, whether it is one of the others."""
    if not (len(keys) and len(others)):
        return np.zeros(len(keys), bool)
    if not (dense := _slots(keys, others)):
        return np.asarray(pc.is_in(_in_arrow(keys), _in_arrow(others)))
    own, other_slots, size = dense
    table = np.zeros(size, bool)
    table[other_slots] = True
    return table.take(own)


def union(*keys: Array) -> Array:
    """Any number of arrays of keys as one. Repeats stay, here and in `difference` and `intersection`."""
    return keys[0] if len(keys) == 1 else np.concatenate([np.empty(0, np.int64), *keys])


def difference(keys: Array, *others: Array) -> Array:
    """The keys that are in none of the others."""
    return keys.compress(~is_among(keys, union(*others)))


def intersection(keys: Array, others: Array) -> Array:
    """The keys that are among the others."""
    return keys.compress(is_among(keys, others))


def distinct(keys: Array) -> Array:
    """Each key once, where it first stands."""
    return keys.compress(first_places(keys, keys) == np.arange(len(keys)))


def _slots(one: Array, other: Array) -> tuple[Array, Array, int] | None:
    """The keys' slots in a table that has one for every row and id, and its size. None if that would be too large.

    Ids are mostly small, and then such a table is several times as fast as hashing.
    """
    keys = np.concatenate([one, other], dtype=np.int64)
    highest_row, highest_id = divmod(int(np.bitwise_or.reduce(keys)), 1 << _ID_BITS)  # upper bounds of both
    size = (highest_row + 1) * (highest_id + 1)
    if highest_id >= _SMALL_TABLE or not 0 < size <= _SPARSEST_TABLE * len(keys) + _SMALL_TABLE:
        return None
    # The row's product with 2**64 overflows, and leaves row * (highest_id + 1) + id in the upper half.
    keys *= (1 << _ID_BITS) + highest_id + 1
    keys >>= _ID_BITS
    return keys[: len(one)], keys[len(one) :], size


def _in_arrow(keys: Array) -> pa.Array:
    return arrow_view(keys.astype(np.int64, copy=False), pa.int64())
