"""The seeds of the random ops."""

import random

import numpy as np

from gtpipe._arguments import coerce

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


def seed_bits(seed: float) -> int:
    """Return a seed's float32 bit pattern, as an int32."""
    return int(np.float32(seed).view(np.int32))
