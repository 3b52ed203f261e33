"""The float32 functions against float64, over every exponent."""

import numpy as np
import pytest
from op_examples import tensor

from gtpipe.sentis.ops import OPS

FUNCTIONS = "exp log erf sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"


def assert_within_five_units(result, exact):
    rounded = exact.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(result[~finite], rounded[~finite])
    assert (np.abs(result - exact)[finite] / np.spacing(np.abs(rounded[finite]))).max() <= 5


@pytest.fixture(scope="module")
def samples():
    rng = np.random.default_rng(0)
    anything = rng.integers(2**32, size=100_000, dtype=np.uint32).view(np.float32)
    return np.concatenate([anything, *(rng.normal(0, scale, 50_000) for scale in (1, 30))], dtype=np.float32)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", FUNCTIONS.split())
def test_accuracy(ops, samples, name):
    assert_within_five_units(getattr(ops, name)(tensor(samples)).numpy(), OPS[name].reference(samples.astype(float)))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_accuracy_of_pow_and_f_mod(ops, samples):
    a, b = samples, np.random.default_rng(1).permutation(samples)
    assert_within_five_units(ops.pow(tensor(a), tensor(b)).numpy(), a.astype(float) ** b)
    np.testing.assert_array_equal(ops.f_mod(tensor(a), tensor(b)).numpy(), np.fmod(a, b))
