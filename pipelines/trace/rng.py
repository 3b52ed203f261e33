"""Random numbers that are a function of a capture's key, so that no order of work changes them."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.trace.host import GROUP, Group, Host

# SplitMix64's constants. NumPy takes longer to convert a large Python integer than to compute with it.
_GOLDEN, _LAST_SHIFT = np.uint64(0x9E3779B97F4A7C15), np.uint64(31)
_ROUNDS = (np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)), (np.uint64(27), np.uint64(0x94D049BB133111EB))
# An odd number that is unrelated to _GOLDEN, or a repeat would get the first visit's later draws.
_REPEAT_STEP = np.uint64(0xD1342543DE82EF95)

REPEAT = "\0repeat"
"""A hidden column of captures: how often a loader has taken the same row before in the epoch."""
FIRST_STEP, FIRST_SENSOR = "\0first step", "\0first sensor"
"""Hidden columns of the captures in a loader's clips and views: the key of their sample's first capture."""

SameFor = Literal["capture", "frame", "sequence"]
SAME_FOR_HELP = (
    "Which captures get the same draws: all cameras of a frame, or a whole sequence. By default each capture has its "
    "own, or each sample in a loader with `clip` or `views`. Noise differs for each capture in any case."
)


class Sharing(NamedTuple):
    """Which captures get the same numbers."""

    same_for: SameFor | None = None
    moves_labels: bool = False
    """If so, a loader's sample is never divided, whatever `same_for` says."""


class Drawn(Host):
    """Random bits, which depend on the seed and the epoch."""


class Rng:
    """Hands out the random numbers of one plan."""

    def __init__(self) -> None:
        self._uses = Counter[tuple[int | str, ...]]()
        self._camera: tuple[str, ...] = ()
        self._alternative: tuple[int, ...] = ()
        self.sharing = Sharing()

    def bits(self, step: int, hashes: Host, count: int) -> Host:
        """That many 64-bit numbers for each of the `row_hashes`. Each call of a step gets others."""
        purpose: tuple[int | str, ...] = (step, *self._alternative, *self._camera)
        self._uses[purpose] += 1
        use: tuple[int | str, ...] = (*purpose, self._uses[purpose])
        return Drawn(lambda own, group: bits(own, (group.seed, group.epoch, *use), count), hashes, GROUP)

    @contextlib.contextmanager
    def shared(self, same_for: SameFor | None, moves_labels: bool = False) -> Iterator[None]:
        """Say which captures share the draws of a block. Without `same_for`, that of an enclosing block holds."""
        enclosing, self.sharing = self.sharing, Sharing(same_for or self.sharing.same_for, moves_labels)
        yield
        self.sharing = enclosing

    @contextlib.contextmanager
    def for_camera(self, step: int, camera: str | None) -> Iterator[None]:
        """Make each such block of a step draw the same for the same camera, whatever other columns there are."""
        self._camera = (camera,) if camera else ()
        self._uses[step, *self._alternative, *self._camera] = 0
        yield
        self._camera = ()

    @contextlib.contextmanager
    def for_alternative(self, place: int) -> Iterator[None]:
        """Give one of a step's alternatives draws of its own, whatever the others draw."""
        self._alternative += (place,)
        yield
        self._alternative = self._alternative[:-1]


def row_hashes(group: Group, runs: pa.Array, *other_keys: pa.Array, sharing: Sharing) -> Array:
    """Hash what counts of each row's key, how often it has been processed, and which repeat of it this is.

    If a processed row drew as its source did, a second `random_flip` would undo the first.
    """
    names = runs.to_pylist()
    if group.histories:
        histories = {run: group.histories.of(run) for run in set(names)}
        renamed = {run: f"{name}\0{times}" if times else name for run, (name, times) in histories.items()}
        names = list(map(renamed.__getitem__, names))
    hidden = group.captures.records.schema.names
    if sharing.same_for or FIRST_STEP in hidden:
        other_keys = _shared_keys(group.captures.records, sharing, *other_keys)
    keys = zip(names, *(map(str, key.to_pylist()) for key in other_keys), strict=True)
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, map(str.encode, map("\0".join, keys))), np.uint64, len(names))
    if REPEAT in hidden:
        hashes += group.captures.records[REPEAT].to_numpy().astype(np.uint64) * _REPEAT_STEP
    return hashes


def _shared_keys(
    records: pa.Table, sharing: Sharing, sequences: pa.Array, steps: pa.Array, sensors: pa.Array, *objects: pa.Array
) -> tuple[pa.Array, ...]:
    """Keys that are equal for just those rows of a run which share their draws.

    A sample's first capture has those that it would have alone.
    """
    if sharing.same_for == "sequence":
        return sequences, *objects
    if FIRST_STEP in records.schema.names:
        if sharing.same_for is None or sharing.moves_labels:
            steps, sensors = records[FIRST_STEP], records[FIRST_SENSOR]
        else:  # clips overlap, and a capture draws anew in each
            pairs = zip(records[FIRST_STEP].to_pylist(), steps.to_pylist(), strict=True)
            steps = pa.array([str(own) if own == first else f"{own} from {first}" for first, own in pairs], pa.string())
    return (sequences, steps, *objects) if sharing.same_for == "frame" else (sequences, steps, sensors, *objects)


def whole_numbers(draws: Array) -> Array:
    """The integers that `Flow.draws` were made of, from which `bits` makes further ones."""
    return (draws * 2**53).astype(np.uint64)


def bits(hashes: Array, purpose: tuple[int | str, ...], count: int) -> Array:
    """`count` numbers for each hash. SplitMix64, unlike NumPy's generators, runs for all captures at once."""
    starts = hashes ^ np.uint64(xxhash.xxh3_64_intdigest(repr(purpose).encode()))
    state: Array = starts[:, None] + np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN
    for shift, factor in _ROUNDS:
        state ^= state >> shift
        state *= factor
    state ^= state >> _LAST_SHIFT
    return state
