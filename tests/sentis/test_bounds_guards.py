"""Kernels check no bounds, so what guards them must hold under `python -O` too."""

import ast
from pathlib import Path

import numpy as np
import pytest

import gtpipe.sentis
from gtpipe.errors import ArgumentError
from gtpipe.sentis.cpu.backend import CPUDevice
from gtpipe.sentis.enums import DataType
from gtpipe.sentis.graph.expr import variable
from gtpipe.sentis.graph.program import Program
from gtpipe.sentis.graph.tracing import Input, TracingOps
from gtpipe.sentis.ops.declaration import Operand


@pytest.mark.parametrize("array", [np.zeros(5, "f4"), np.zeros(6, "i4"), np.zeros(12, "f4")[::2]])
def test_a_program_refuses_an_array_that_its_kernels_would_misread(array):
    x = Input(DataType.FLOAT, [3])
    executable = Program({x: x.dtype}, [(TracingOps().neg(x), x.dtype)], CPUDevice()).for_shapes(((3,),))
    with pytest.raises(ArgumentError, match="contiguous float32"):
        executable.run(2, [array], executable.allocate(2))


@pytest.mark.parametrize("index", [variable(4), variable(3) - 1])
def test_an_op_cannot_read_where_it_is_not_provably_in_bounds(index):
    with pytest.raises(IndexError, match="could lie outside"):
        Operand.__getitem__(Input(DataType.FLOAT, [3]), [index])  # as a formula indexes its operands


def test_no_guard_is_an_assert():
    for file in Path(gtpipe.sentis.__file__).parent.rglob("*.py"):
        assert not any(isinstance(node, ast.Assert) for node in ast.walk(ast.parse(file.read_bytes()))), file
