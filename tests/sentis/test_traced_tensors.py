"""A formula gives on traced tensors what it gives on NumPy's arrays, or is refused."""

import itertools
import operator
import pickle

import numpy as np
import pytest
from law_backend import ReferenceProgram

from gtpipe.errors import UsageError
from gtpipe.sentis import DataType, TensorFloat, TensorInt, fused
from gtpipe.sentis.graph.recording import Recording
from gtpipe.sentis.graph.tracing import Input, TracingOps

RNG = np.random.default_rng(0)
ARRAYS = {
    "f": RNG.uniform(-4, 4, (4, 5, 3)).astype("f4"),
    "i": RNG.integers(-9, 9, (4, 5, 3), "i4"),
    "odd": np.array([[1, np.nan, -np.inf], [np.inf, 0, -np.inf], [-2, 0.1, -np.inf]], "f4"),
    "ids": np.array([2**24, 2**24 + 1, -(2**31), 2**31 - 1], "i4"),
}


def symbols(varying=False):
    return {
        name: Input(
            DataType.FLOAT if each.dtype.kind == "f" else DataType.INT, [None] * each.ndim if varying else each.shape
        )
        for name, each in ARRAYS.items()
    }


def assert_as_numpy(formula, varying=False):
    inputs = symbols(varying)
    with np.errstate(all="ignore"):
        expected, traced = np.asarray(formula(ARRAYS)), formula(inputs)
    program = ReferenceProgram(list(inputs.values()), [(traced, traced.data_type.dtype)], None)
    (found,) = program.one_capture(ARRAYS.values())
    assert ("b" if traced.is_bool else found.dtype.kind) == expected.dtype.kind
    assert found.shape == expected.shape and (varying or traced.sizes == expected.shape)
    np.testing.assert_allclose(found, expected, rtol=2e-5 if found.dtype.kind == "f" else 0, atol=1e-6)


def evaluated(text):
    return lambda names: eval(text, {"np": np, "ops": TracingOps(), **names})


OPERANDS = ["f", "i", "f > 0", "i[::-1]", "f[0, 0]", "3", "-2.5", "0", "True", "np.float32(2)", "np.array([2, -1, 3])"]
OPERATORS = "add sub mul truediv floordiv mod pow lt le eq ne gt ge and_ or_ xor lshift rshift"


@pytest.mark.parametrize("name", OPERATORS.split())
def test_an_operator_means_what_it_does_in_numpy(name):
    function, agreed = getattr(operator, name), 0
    for a, b in itertools.product(OPERANDS, repeat=2):
        if {a, b}.isdisjoint(OPERANDS[:5]):
            continue

        def formula(names, a=a, b=b):
            return function(evaluated(a)(names), evaluated(b)(names))

        try:
            formula(symbols())
        except UsageError:
            has_floats = any(np.asarray(evaluated(each)(ARRAYS)).dtype.kind == "f" for each in (a, b))
            both_booleans = {a, b} <= {"f > 0", "True"} and name in ("add", "sub")
            assert both_booleans or "shift" in name or has_floats == (name != "pow"), (a, b)
            assert both_booleans or name in ("pow", "and_", "or_", "xor", "lshift", "rshift"), (a, b)
        else:
            assert_as_numpy(formula)
            agreed += 1
    assert agreed


FORMULAS = """
f[..., 0]; f[-1]; f[1:3, None, ::2]; f[:, -2, ...]; f[None, ..., None]; f[()]; f[np.int64(2), 1, 0]; f[9:]; f[:-9]
-f; -i; +f; abs(i); ~(f > 0); ~((f > 0) & (i < 2))[0]; ~np.where(i > 0, f > 0, i > 3); (f > 0).sum()
1 // (f * 0 + 0.1); np.ones((2, 5)) @ f; np.minimum(0, odd); np.abs(f); np.flip(i)
ids == 16777217.0; ids > 2**24; ids // 3; ids % -7; ids >> 4; i ** 5; abs(f) ** 0.5; f @ np.eye(3)[::-1]
f.T; f.transpose(2, 0, 1); f.transpose((-1, 0, 1)); f[:1].squeeze(0); f.astype(int); f.astype(bool); i.astype("float32")
f.round(); f.clip(-1, 2); f.clip(None, 0.5); i.clip(0, 3); i.clip(0.5, 3); f.clip(i, 2); np.clip(odd, 0, 1)
f.sum(-1); i.sum((0, 2), keepdims=True); f.sum(()); i.mean(); f.std(0); np.var(i, axis=1); (f > 0).any(0); i.all(-1)
odd.max(0); odd.min(1); odd.max(); (-odd).min(0); i.max(-1); (f > 0).max(0); np.maximum(odd, odd.T)
np.maximum(f, np.nan); np.where(f > 0, f, 0); np.where(i, 1, 2.5); np.where(odd, 1, 0)
np.where([True, False, True], i, 0)
np.exp(i); np.sqrt(f); np.log(f); np.arctan(f); np.floor(f); np.ceil(f); np.rint(f); np.sign(f); np.square(i)
np.isnan(odd); np.isinf(odd); np.isfinite(odd); np.logical_and(f, i); np.logical_or(i, 0); np.logical_not(i)
np.stack([f, i], -1); np.concatenate([f, f[:1]]); np.moveaxis(f, -1, 0); np.expand_dims(f, (0, 2)); np.flip(f, 1)
np.linalg.norm(f, axis=-1); np.zeros_like(odd); np.ones_like(f > 0); np.full_like(i, 2.5); np.transpose(f)
"""
WITH_KNOWN_LENGTHS = "f[..., [2, 0, -1]]; f.reshape(-1, 3); f.reshape((6, 10)); f[:1].squeeze(); sum(f); f / f.shape[0]"


def listed(texts):
    return [text.strip() for text in texts.replace("\n", ";").split(";") if text.strip()]


@pytest.mark.parametrize("text", listed(FORMULAS + WITH_KNOWN_LENGTHS))
def test_a_formula_means_what_it_does_in_numpy(text):
    assert_as_numpy(evaluated(text))
    if text not in listed(WITH_KNOWN_LENGTHS):
        assert_as_numpy(evaluated(text), varying=True)


def test_every_slice_means_what_it_does_in_numpy():
    bounds = [None, -9, -5, -2, -1, 0, 2, 5, 2**40]
    for parts in itertools.product(bounds, bounds, [None, 2, -1, -2]):
        assert_as_numpy(lambda names, parts=parts: names["i"][:, slice(*parts)])


REFUSED = {
    "f[f > 0]": "mask cannot be an index",
    "f[i]": "ops.gather",
    "np.arange(9)[i]": "no value yet",
    "f[4]": "index 4 lies outside axis 0",
    "f[..., [0, 3]]": "index 3 lies outside axis 2",
    "f[0, :, [0, 1]]": "one axis after the other",
    "f[0, 0, 0, 0]": "more axes",
    "f[1.5]": "is an integer",
    "f.__setitem__(0, 1)": "in place",
    "np.ones(3).__iadd__(f[0, 0])": "written into an array",
    "~i": "x == 0",
    "-(f > 0)": "booleans",
    "0 < f < 1": "cannot test it",
    "max(f, 0)": "cannot test it",
    "float(f.sum())": "not a Python number",
    "np.asarray(f)": '"numpy": True',
    "np.median(f)": "'median' does not take",
    "np.add.reduce(f)": "'reduce' does not take",
    "np.sum(f, dtype=int)": "takes just",
    "f.astype(np.uint8)": "'cast' step",
    "i + 2**31": "32 bits",
    "i @ i.transpose(0, 2, 1)": "floats",
    "f * 'a'": "not 'a'",
    "f + np.ones(2)": "do not broadcast",
    "ops.greater(i, 0.5)": "one data type",
}


@pytest.mark.parametrize("text", REFUSED)
def test_what_would_differ_is_refused(text):
    with pytest.raises(UsageError, match=REFUSED[text]):
        evaluated(text)(symbols())


@pytest.mark.parametrize(
    ("with_ops", "plain"),
    [
        ("ops.greater(f, 2.0)", "f > 2"),
        ("ops.less(2, i)", "i > 2"),
        ("ops.add(i, 1)", "i + 1"),
        ("ops.mul(f, np.array([1, 2, 3]))", "f * [1, 2, 3]"),
        ("ops.where(f > 0, 1, 0.5)", "np.where(f > 0, 1, 0.5)"),
        ("ops.max([f, 0])", "np.maximum(f, 0)"),
        ("ops.gather(np.arange(20) / 2, abs(i), 0)", "abs(i) / 2"),
    ],
)
def test_ops_take_numbers_and_arrays(with_ops, plain):
    assert_as_numpy(lambda names: evaluated(plain if names is ARRAYS else with_ops)(names))


def mixed(ops, f, i):
    return np.where((f > 0) & ~(i == 2), f[..., ::-1] * 2 + i // 3, np.array([1, 2, 3]) - f.max(-1)[..., None])


def test_a_fused_function_takes_operators(ops):
    f, i = ARRAYS["f"], ARRAYS["i"]
    found = fused(mixed)(ops, TensorFloat.from_numpy(f), TensorInt.from_numpy(i))
    np.testing.assert_allclose(found.numpy(), mixed(None, f, i), rtol=1e-6, atol=1e-6)


def test_a_recording_survives_pickling():
    inputs = [symbols()[name] for name in "fi"]
    recording = pickle.loads(pickle.dumps(Recording(inputs, fused(mixed)(TracingOps(), *inputs))))
    assert_as_numpy(
        lambda names: (
            mixed(None, names["f"], names["i"])
            if names is ARRAYS
            else recording.replay(TracingOps(), [names["f"], names["i"]])
        )
    )
