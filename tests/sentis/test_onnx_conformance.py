import onnxruntime
import pytest
from onnx_cases import CANCELLING, DISPUTED, all_cases, check, supported_cases


def test_every_supported_case_is_here():
    assert (len(supported_cases()), len(all_cases())) == (1205, 2228)


@pytest.mark.parametrize("case", supported_cases(), ids=lambda case: case.name)
def test_case(backend, case):
    if case.name == DISPUTED:
        feeds = {"x": case.inputs[0]}
        [wanted] = onnxruntime.InferenceSession(case.model, providers=["CPUExecutionProvider"]).run(None, feeds)
        assert abs(wanted - case.outputs[0]).max() > 0.01
        case = case._replace(outputs=[wanted], atol=1e-6)
    check(backend, case._replace(atol=1e-6) if CANCELLING.fullmatch(case.name) else case)
