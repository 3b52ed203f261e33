import math
import struct

import numpy as np
import pytest

from gtpipe.errors import ArgumentError
from gtpipe.sentis import Random, TensorFloat, TensorInt, fused


def unity_draws(seed, element):
    """Unity's generator for one element, in plain integers."""
    n = (struct.unpack("I", struct.pack("f", seed))[0] + element) % 2**32
    h = ((2**31 - 1 if n == 2**32 - 1 else n) + 62) % 2**32
    h = (h ^ 61 ^ h >> 16) * 9 % 2**32
    h = (h ^ h >> 4) * 0x27D4EB2D % 2**32
    h ^= h >> 15
    while True:
        h ^= h << 13 & 2**32 - 1
        h ^= h >> 17
        h ^= h << 5 & 2**32 - 1
        yield (h >> 9) / 2**23


def unity_normal(draws):
    while True:
        u, v = 2 * next(draws) - 1, 2 * next(draws) - 1
        if 0 < (square := u * u + v * v) < 1:
            return u * math.sqrt(-2 * math.log(square) / square)


@pytest.mark.parametrize("seed", [0.0, 1.5, -3e30])
def test_the_draws_are_unitys(ops, seed):
    uniform = [next(unity_draws(seed, element)) for element in range(600)]
    assert ops.random_uniform([20, 30], 0, 1, seed).numpy().ravel().tolist() == uniform
    probabilities = TensorFloat([600], [0.3] * 600)
    assert ops.bernoulli(probabilities, "int", seed).numpy().tolist() == [probabilities[0] > draw for draw in uniform]
    normal = [unity_normal(unity_draws(seed, element)) for element in range(600)]
    np.testing.assert_allclose(ops.random_normal([600], 0, 1, seed).numpy(), normal, 1e-4, 1e-5)


def test_without_a_seed_each_call_differs_until_the_generator_is_reset(ops):
    def two_calls():
        Random.set_seed(7)
        return [ops.random_uniform([4], 0, 1, None).numpy().tolist() for _ in range(2)]

    first, second = two_calls()
    assert first != second
    assert two_calls() == [first, second]


def test_a_fused_function_takes_its_seed_as_a_tensor(ops):
    noise = fused(lambda ops, *seed: ops.random_uniform([4], 0, 1, *seed or [None]))
    assert noise(ops, TensorInt(1)).numpy().tolist() != noise(ops, TensorInt(9)).numpy().tolist()
    with pytest.raises(ArgumentError, match="'seed' cannot be None in a fused function"):
        noise(ops)
