"""Random numbers that are a function of a capture's key, so that no order of work changes them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from gtpipe.perception.element_type import Array


def key_hashes(*keys: pa.Array) -> Array:
    texts = pc.binary_join_element_wise(*(key.cast(pa.string()) for key in keys), "\0").cast(pa.binary())
    return np.array(list(map(xxhash.xxh3_64_intdigest, texts.to_numpy(zero_copy_only=False))), np.uint64)


def bits(hashes: Array, purpose: tuple[int, ...], count: int) -> Array:
    """`count` numbers for each hash. SplitMix64, unlike NumPy's generators, runs for all captures at once."""
    starts = hashes ^ np.uint64(xxhash.xxh3_64_intdigest(repr(purpose).encode()))
    state = starts[:, None] + np.arange(1, count + 1, dtype=np.uint64) * 0x9E3779B97F4A7C15
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9
    state = (state ^ state >> 27) * 0x94D049BB133111EB
    return np.asarray(state ^ state >> 31)
