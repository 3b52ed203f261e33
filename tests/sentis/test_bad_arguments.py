"""An error names the op, the argument, what came and what was wanted."""

import math
import re

import numpy as np
import pytest
from op_examples import examples, tensor, with_arrays_as

from gtpipe.errors import UsageError
from gtpipe.sentis import CPUOps, TensorFloat, TensorInt
from gtpipe.sentis.graph.tracing import TracingOps
from gtpipe.sentis.ops import OPS

F, I = (lambda *shape: TensorFloat.zeros(shape)), (lambda *shape: TensorInt.zeros(shape))  # noqa: E741
IMAGE = F(1, 2, 4, 4)

# fmt: off
REFUSED = [
    ("add", (F(2), I(2)), "one data type, but TensorFloat(2) and TensorInt(2) came"),
    ("add", (I(2), 1.0), "A plain number goes only with a Float tensor"),
    ("where", (I(2), F(2), I(2)), "one data type"),
    ("reshape", (F(2, 3), [4]), "'shape' must have as many elements as TensorFloat(2, 3), but [4] came"),
    ("mat_mul_2d", (F(2, 3), F(2, 3), False, False), "'y' must have the inner length 3 of TensorFloat(2, 3)"),
    ("top_k", (F(3), 4, 0, True, True), "'k' must lie between 0 and the length of axis 0 of TensorFloat(3), but 4"),
    ("slice", (F(3), [0], [3], None, [0]), "'steps' must not hold 0, but [0] came"),
    ("range", (0, 5, 0), "'delta' must not be 0"),
    ("transpose", (F(2, 3), [0, -1]), "'permutations' must list each axis of TensorFloat(2, 3) once"),
    ("reduce_sum", (F(2, 0), [1], False), "'axes' must not name an empty axis"),
    ("gather", (F(0), I(1), 0), "'x' must have elements on axis 0"),
    ("scatter_nd", (F(3), I(2, 1), F(3), "add"), "'updates' must have the shape (2), but TensorFloat(3) came"),
    ("conv", (IMAGE, F(3, 1, 1, 1), None, 2, [1, 1], [0] * 4, [1, 1], "none"), "'groups' must divide"),
    ("conv", (IMAGE, F(1, 2, 5, 5), None, 1, [1, 1], [0] * 4, [1, 1], "none"), "'k' must fit in"),
    ("max_pool", (IMAGE, [2, 2], [0, 1], [0] * 4), "'stride' must have 2 entries of at least 1"),
    ("layer_normalization", (IMAGE, F(2), F(4), 0.1), "'s' must have the shape (4)"),
    ("conv", (IMAGE, F(1, 2, 1, 1), None, 1, [1, 2**70], [0] * 4, [1, 1], "none"), "'stride' must fit in 32 bits"),
    ("resize", (F(2, 2), [1e9, 1e9], "nearest"), "A tensor has at most 1,099,511,627,776 elements"),
    ("pad", (F(2), [0, 0], "wrap"), "'pad_mode'"),
    ("nms", (F(2, 4), F(2), 0.5, math.nan), "'score_threshold' must be a number or None"),
]
# fmt: on


@pytest.mark.parametrize(("name", "arguments", "message"), REFUSED)
def test_the_message(name, arguments, message):
    with pytest.raises(UsageError, match=f"^{name}: .*{re.escape(message)}"):
        getattr(CPUOps(), name)(*arguments)


@pytest.mark.parametrize("name", OPS)
def test_a_wrong_argument_is_refused_or_harmless(name):
    wrong = [None, "x", -1, 0, 99, 2**70, 10**400, math.nan, [], [-1], [1, 2, 3], [[1]], F(), F(0), I(7), F(*[1] * 8)]
    arguments, refused = with_arrays_as(tensor, examples(name, ["small"])[0]), 0
    for at, value in np.ndindex(len(arguments), len(wrong)):
        try:
            getattr(TracingOps(), name)(*arguments[:at], wrong[value], *arguments[at + 1 :])
        except UsageError as error:
            assert str(error).startswith(f"{name}: ")
            refused += 1
    assert refused
