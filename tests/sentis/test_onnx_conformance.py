import pytest
from onnx_cases import check, usable_cases


def test_every_expressible_case_is_here():
    assert len(usable_cases()) == 465
    assert len({case.operator for case in usable_cases()}) == 110


@pytest.mark.parametrize("case", usable_cases(), ids=lambda case: case.name)
def test_case(ops, case):
    check(ops, case)
