"""Random numbers that are a function of a capture's key, so that no order of work changes them."""

import contextlib
from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.trace.host import GROUP, Group, Host


class Rng:
    """Hands out the random numbers of one plan."""

    def __init__(self) -> None:
        self.drawn: set[Host] = set()
        self._uses = Counter[tuple[int | str, ...]]()
        self._camera: tuple[str, ...] = ()

    def bits(self, step: int, hashes: Host, count: int) -> Host:
        """That many 64-bit numbers for each of the `row_hashes`. Each call of a step gets others."""
        purpose: tuple[int | str, ...] = (step, *self._camera)
        self._uses[purpose] += 1
        use: tuple[int | str, ...] = (*purpose, self._uses[purpose])
        drawn = Host(lambda own, group: bits(own, (group.seed, group.epoch, *use), count), hashes, GROUP)
        self.drawn.add(drawn)
        return drawn

    @contextlib.contextmanager
    def for_camera(self, step: int, camera: str | None) -> Iterator[None]:
        """Make each such block of a step draw the same for the same camera, whatever other columns there are."""
        self._camera = (camera,) if camera else ()
        self._uses[step, *self._camera] = 0
        yield
        self._camera = ()


def row_hashes(group: Group, runs: pa.Array, *other_keys: pa.Array) -> Array:
    """Hash each row's key, and how often it has been processed.

    If a processed row drew as its source did, a second `random_flip` would undo the first.
    """
    if group.histories:
        distinct = runs.dictionary_encode()
        histories = map(group.histories.of, distinct.dictionary.to_pylist())
        runs = pa.array([f"{name}\0{times}" if times else name for name, times in histories]).take(distinct.indices)
    keys = (key.cast(pa.string()) for key in (runs, *other_keys))
    joined = pc.binary_join_element_wise(*keys, "\0").cast(pa.binary())
    return np.array(list(map(xxhash.xxh3_64_intdigest, joined.to_numpy(zero_copy_only=False))), np.uint64)


def bits(hashes: Array, purpose: tuple[int | str, ...], count: int) -> Array:
    """`count` numbers for each hash. SplitMix64, unlike NumPy's generators, runs for all captures at once."""
    starts = hashes ^ np.uint64(xxhash.xxh3_64_intdigest(repr(purpose).encode()))
    state = starts[:, None] + np.arange(1, count + 1, dtype=np.uint64) * 0x9E3779B97F4A7C15
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9
    state = (state ^ state >> 27) * 0x94D049BB133111EB
    return np.asarray(state ^ state >> 31)
