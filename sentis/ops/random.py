"""Random ops. Each element has a generator of its own, seeded by the op's seed plus its flat position."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gtpipe._arguments import coerce
from gtpipe.errors import ArgumentError
from gtpipe.sentis.enums import DataType
from gtpipe.sentis.graph.expr import INT_MAX, Expr, Index, Type, constant, flatten, fold_range, parameter, where
from gtpipe.sentis.graph.functions import log, reinterpret, shift_right_unsigned, sqrt
from gtpipe.sentis.ops.declaration import Floats, Ints, Operand, Result, op, require
from gtpipe.sentis.storage import HostArray

# A point misses the unit disc with probability 0.215, so this many never all do.
_MOST_POINTS = 64

_Seed = Ints | float | None
_generator = random.Random()


class Random:
    """The generator that seeds a random op whose `seed` is None."""

    @staticmethod
    def set_seed(seed: int) -> None:
        """Start afresh, so that the same calls give the same tensors again."""
        _generator.seed(coerce("seed", seed, int) % 2**32)


def fresh_seed() -> int:
    """Draw the next 32 bits of `Random`, as an int32."""
    return _generator.getrandbits(32) - 2**31


def _seed_bits(seed: float) -> int:
    """Return a seed's float32 bit pattern, as an int32."""
    return int(np.float32(seed).view(np.int32))


def _first_state(seed: _Seed) -> Callable[[Expr], Expr]:
    """Return the function from a flat position to its generator's first state, which is Wang's hash."""
    if seed is None:
        raise ArgumentError("'seed' cannot be None in a fused function, which is traced once. Pass an Int of rank 0.")
    if isinstance(seed, Operand):
        require(seed.rank == 0, "seed", "be a number, or an Int tensor of rank 0", seed)
    bits = seed if isinstance(seed, Operand) else parameter(_seed_bits(seed), Type.INT)

    def state(position: Expr) -> Expr:
        n = (bits[()] if isinstance(bits, Operand) else bits) + position.to(Type.INT)
        h = where(n.eq(-1), INT_MAX, n) + 62
        h = (h ^ 61 ^ shift_right_unsigned(h, 16)) * 9
        h = (h ^ shift_right_unsigned(h, 4)) * 0x27D4EB2D
        return h ^ shift_right_unsigned(h, 15)

    return state


def _stepped(state: Expr) -> Expr:
    """Advance a state by xorshift32."""
    state ^= state << 13
    state ^= shift_right_unsigned(state, 17)
    return state ^ (state << 5)


def _draw(state: Expr) -> Expr:
    """Draw the next value in [0, 1)."""
    return reinterpret(shift_right_unsigned(_stepped(state), 9) | 0x3F800000) - 1.0


def _draws_numpy(shape: Sequence[int], seed: HostArray | float) -> Iterator[HostArray]:
    """Yield each element's successive draws."""
    bits = np.int32(_seed_bits(seed) if isinstance(seed, float) else seed)
    n = np.arange(math.prod(shape), dtype=np.uint32) + bits.view(np.uint32)
    h: Any = np.where(n == 0xFFFFFFFF, np.uint32(INT_MAX), n) + 62
    h = (h ^ 61 ^ h >> 16) * 9
    h = (h ^ h >> 4) * 0x27D4EB2D
    h ^= h >> 15
    while True:
        h ^= h << 13
        h ^= h >> 17
        h ^= h << 5
        yield ((h >> 9) / 2**23).astype(np.float32).reshape(shape)


def _random(s: Sequence[int], seed: _Seed, value: Callable[[Expr], Expr]) -> Result:
    require(all(size >= 0 for size in s), "s", "hold no negative length", s)
    state = _first_state(seed)
    return Result(DataType.FLOAT, s, lambda index: value(state(flatten(index, s))))


def _uniform_numpy(s: Sequence[int], low: float, high: float, seed: HostArray | float) -> Any:
    return low + (np.float32(high) - low) * next(_draws_numpy(s, seed))


@op("RandomUniform", _uniform_numpy)
def random_uniform(s: Sequence[int], low: float, high: float, seed: _Seed) -> Result:
    """A tensor of the shape s, uniform from low to high. A seed of None is drawn from `Random`."""
    start, end = parameter(low), parameter(high)
    return _random(s, seed, lambda state: start + (end - start) * _draw(state))


def _normal_numpy(s: Sequence[int], mean: float, scale: float, seed: HostArray | float) -> Any:
    draws, normal = _draws_numpy(s, seed), np.full(s, np.nan, np.float32)
    while np.isnan(normal).any():
        u, v = 2 * next(draws) - 1, 2 * next(draws) - 1
        square = u * u + v * v
        square = np.where((square > 0) & (square < 1), square, np.nan)
        normal = np.where(np.isnan(normal), u * np.sqrt(-2 * np.log(square) / square), normal)
    return mean + scale * normal


@op("RandomNormal", _normal_numpy)
def random_normal(s: Sequence[int], mean: float, scale: float, seed: _Seed) -> Result:
    """A tensor of the shape s, normal with the standard deviation `scale`. A seed of None is drawn from `Random`."""

    def point(state: Expr) -> tuple[Expr, Expr]:
        """Draw a point for Marsaglia's polar method. Return its first coordinate and its squared length."""
        u, v = _draw(state) * 2.0 - 1.0, _draw(_stepped(state)) * 2.0 - 1.0
        return u, u * u + v * v

    def pass_over_a_miss(state: Expr, _: Expr) -> Expr:
        square = point(state)[1]
        return where((square > 0.0) & (square < 1.0), state, _stepped(_stepped(state)))

    def value(state: Expr) -> Expr:
        u, square = point(fold_range(constant(_MOST_POINTS, Type.INDEX), state, pass_over_a_miss, settles=True))
        return parameter(mean) + parameter(scale) * (u * sqrt(log(square) * -2.0 / square))

    return _random(s, seed, value)


def _bernoulli_numpy(x: HostArray, data_type: DataType, seed: HostArray | float) -> HostArray:
    return np.asarray(x > next(_draws_numpy(x.shape, seed)), data_type.dtype)


@op("Bernoulli", _bernoulli_numpy, elementwise=True)
def bernoulli(x: Floats, data_type: DataType, seed: _Seed) -> Result:
    """1 with the probability x, else 0. A seed of None is drawn from `Random`."""
    state = _first_state(seed)

    def element(index: Index) -> Expr:
        return (x[index] > _draw(state(flatten(index, x.sizes)))).to(Type.of(data_type))

    return Result(data_type, x.shape, element)


@op(
    "RandomUniformLike",
    lambda x, low, high, seed: _uniform_numpy(x.shape, low, high, seed),
    elementwise=True,
    extension=True,
)
def random_uniform_like(x: Floats, low: float, high: float, seed: _Seed) -> Result:
    """`random_uniform` in the shape of x, which a traced function need not know."""
    state, start, end = _first_state(seed), parameter(low), parameter(high)
    return Result(DataType.FLOAT, x.shape, lambda index: start + (end - start) * _draw(state(flatten(index, x.sizes))))
