import pytest

from gtpipe import GtpipeError
from gtpipe.sentis import CPUOps, TensorFloat, fused


def test_one_value_is_true_or_false_and_several_are_neither():
    ops, small, large = CPUOps(), TensorFloat([1], [1]), TensorFloat([1], [100])
    assert ops.greater(large, small) and not ops.greater(small, large)
    with pytest.raises(GtpipeError, match="no one truth value"):
        bool(TensorFloat([2], [1, 1]))


@pytest.mark.parametrize("peek", [lambda ops, x: ops.abs(x) if x else x, lambda ops, x: x.numpy()])
def test_a_traced_function_cannot_look_at_a_value(peek):
    with pytest.raises(GtpipeError, match="no value yet"):
        fused(peek)(CPUOps(), TensorFloat([1], [1]))
