"""Printing a kernel as CUDA source."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from gtpipe.sentis.graph.expr import Type, walk
from gtpipe.sentis.graph.kernel import Buffer, MapKernel
from gtpipe.sentis.graph.printing import Printer, indented

# No fused multiply-add, so that floats round as on the CPU, and the integers made from them are equal.
COMPILE_OPTIONS = ("--fmad=false",)

_TYPES = {Type.FLOAT: "float", Type.INT: "int", Type.BOOL: "bool", Type.INDEX: "offset_t"}
C_TYPES = {
    "bool": "unsigned char",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "int32": "int",
    "uint32": "unsigned int",
    "int64": "long long",
    "float32": "float",
    "float64": "double",
}


class CudaPrinter(Printer):
    """Prints `kernel(threads, inner extents..., buffers..., parameters...)`: a thread for each loop body."""

    # Signed overflow is undefined in C++, so int32 wraps through unsigned.
    templates: ClassVar[Mapping[str | tuple[str, Type], str]] = {
        "add": "{0} + {1}",
        "sub": "{0} - {1}",
        "mul": "{0} * {1}",
        "div": "{0} / {1}",
        "neg": "-{0}",
        "and": "{0} & {1}",
        "or": "{0} | {1}",
        "not": "!{0}",
        "lt": "{0} < {1}",
        "le": "{0} <= {1}",
        "eq": "{0} == {1}",
        "select": "{0} ? {1} : {2}",
        "xor": "{0} ^ {1}",
        "shl": "(int)((unsigned){0} << {1})",
        "shr": "{0} >> {1}",
        "fma": "fmaf({0}, {1}, {2})",
        ("reinterpret", Type.FLOAT): "__float_as_int({0})",
        ("reinterpret", Type.INT): "__int_as_float({0})",
        "library": "{0} ? {2}f({3}) : {1}",
        "abs": "fabsf({0})",
        **{name: f"{name}f({{0}})" for name in ("ceil", "floor", "rint", "sqrt")},
        **{
            (name, Type.INT): f"(int)((unsigned){{0}} {sign} (unsigned){{1}})"
            for name, sign in {"add": "+", "sub": "-", "mul": "*"}.items()
        },
        ("div", Type.INT): "{1} == 0 ? 0 : {1} == -1 ? (int)(0u - (unsigned){0}) : {0} / {1}",
    }

    def __init__(self, kernel: MapKernel) -> None:
        super().__init__(kernel)
        stores = self.stores()
        depths = range(len(kernel.loops), 1, -1)
        signature = [
            "offset_t threads",
            *(f"offset_t extent{depth}" for depth in reversed(depths)),
            *(
                f"{'const ' * (buffer is not kernel.output)}{C_TYPES[buffer.dtype.name]}* __restrict__ {name}"
                for buffer, name in self.buffers.items()
            ),
            *(f"{_TYPES[expr.type]} {name}" for expr, name in self.parameters.items()),
        ]
        body = [
            "unsigned_t rest = (unsigned_t)blockIdx.x * blockDim.x + threadIdx.x;",
            "if (rest >= (unsigned_t)threads) return;",
            *(
                f"offset_t i{depth} = rest % (unsigned_t)extent{depth}; rest /= (unsigned_t)extent{depth};"
                for depth in depths
            ),
            "offset_t i1 = rest;",
            *(line for block in self.blocks[: len(kernel.loops) + 1] for line in block),
            *stores,
        ]
        self._text = "\n".join([f'extern "C" __global__ void kernel({", ".join(signature)}) {{', *indented(body), "}"])
        exprs = walk(kernel.expressions)
        self._largest_constant = max(
            (abs(expr.detail) for expr in exprs if expr.op == "constant" and expr.type is Type.INDEX),
            default=0,
        )

    def needs_wide_offsets(self, count: int) -> bool:
        """32-bit index arithmetic is much faster, and safe while sizes leave room for sums of them."""
        return max(self._largest_constant, *(count * buffer.length for buffer in self.buffers)) >= 2**29

    def source(self, wide: bool) -> str:
        offset = "long long" if wide else "int"
        return f"typedef {offset} offset_t;\ntypedef unsigned {offset} unsigned_t;\n{self._text}\n"

    def parameter_values(self, wide: bool) -> list[Any]:
        types = {Type.FLOAT: np.float32, Type.INT: np.int32, Type.INDEX: np.int64 if wide else np.int32}
        return [types[expr.type](expr.detail) for expr in self.parameters]

    def literal(self, value: float, type: Type) -> str:
        if type is not Type.FLOAT:
            return f"({_TYPES[type]})({value}LL)"
        if math.isfinite(value):
            return f"({value!r}f)"
        return f"__int_as_float({np.float32(value).view(np.int32)})"

    def load(self, buffer: Buffer, offset: str, type: Type) -> str:
        return f"({_TYPES[type]})({self.buffers[buffer]}[{offset}]{' != 0' * (buffer.dtype == np.bool_)})"

    def store(self, offset: str, value: str, type: Type) -> str:
        dtype = self.kernel.output.dtype
        return f"b0[{offset}] = ({C_TYPES[dtype.name]})({value}{' != 0' * (dtype == np.bool_)});"

    def convert(self, value: str, source: Type, target: Type) -> str:
        return f"({_TYPES[target]}){value}"

    def assignment(self, name: str, value: str, type: Type | None) -> str:
        return f"{_TYPES[type]} {name} = {value};" if type else f"{name} = {value};"

    def loop(self, counter: str, extent: str, body: Sequence[str]) -> list[str]:
        return [f"for (offset_t {counter} = 0; {counter} < {extent}; ++{counter}) {{", *indented(body), "}"]
