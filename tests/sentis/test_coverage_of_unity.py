import inspect
from pathlib import Path

from gtpipe.sentis import CPUOps, GPUPixelOps
from gtpipe.sentis.barracuda import BurstCPUOps
from gtpipe.sentis.graph.tracing import TracingOps
from gtpipe.sentis.ops import OPS


def unity(library):
    rows = map(str.split, Path(__file__).with_name("unity_methods.txt").read_text().splitlines())
    return {name: (onnx, parameters) for first, name, onnx, *parameters in rows if first == library}


def parameters_of(owner, name):
    return [key for key in inspect.signature(getattr(owner, name)).parameters if key != "self"]


def test_every_sentis_op_has_unitys_name_and_parameters_and_all_others_are_marked():
    assert len(unity("sentis")) == 122
    for owner in (CPUOps, GPUPixelOps, TracingOps):
        ours = {name: (op.onnx or "-", parameters_of(owner, name)) for name, op in OPS.items() if not op.extension}
        assert ours == unity("sentis")


def test_every_barracuda_method_has_unitys_name_and_parameters():
    assert len(unity("barracuda")) == 51
    for name, (_, parameters) in unity("barracuda").items():
        assert parameters_of(BurstCPUOps, name) == parameters
