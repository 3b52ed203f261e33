"""Printing a kernel as CUDA source."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from gtpipe._integers import ceil_div
from gtpipe.sentis.graph.expr import Type, walk
from gtpipe.sentis.graph.kernel import Buffer, MapKernel
from gtpipe.sentis.graph.printing import Printer, indented

# No fused multiply-add, so that floats round as on the CPU, and the integers made from them are equal.
COMPILE_OPTIONS = ("--fmad=false",)
BLOCK = 256

# The memory is kept busy only if each thread has several loads under way.
_BODIES_A_THREAD = 4
_COARSEN_FROM_ELEMENTS = 1 << 12
_COARSEN_UP_TO_LINES = 250
_TILE = 32

_TYPES = {Type.FLOAT: "float", Type.INT: "int", Type.BOOL: "bool", Type.INDEX: "offset_t"}
C_TYPES: Mapping[np.dtype[Any], str] = {
    np.dtype("bool"): "unsigned char",
    np.dtype("uint8"): "unsigned char",
    np.dtype("uint16"): "unsigned short",
    np.dtype("int32"): "int",
    np.dtype("uint32"): "unsigned int",
    np.dtype("int64"): "long long",
    np.dtype("float32"): "float",
    np.dtype("float64"): "double",
}


def _unrolled(count: int, body: Sequence[str]) -> list[str]:
    return ["#pragma unroll", f"for (int u = 0; u < {count}; ++u) {{", *indented(body), "}"]


class CudaPrinter(Printer):
    """Prints `kernel(units, extents..., buffers..., parameters...)`.

    A unit is a thread, which runs a few loop bodies far apart; in a transpose it is a block, which takes a tile.
    """

    types = _TYPES
    # Signed overflow is undefined in C++, so int32 wraps through unsigned.
    templates: ClassVar[Mapping[str | tuple[str, Type], str]] = {
        "convert": "({1}){0}",
        "not": "!{0}",
        "select": "{0} ? {1} : {2}",
        "xor": "{0} ^ {1}",
        "shl": "(int)((unsigned){0} << {1})",
        "shr": "{0} >> {1}",
        "fma": "fmaf({0}, {1}, {2})",
        ("reinterpret", Type.FLOAT): "__float_as_int({0})",
        ("reinterpret", Type.INT): "__int_as_float({0})",
        "library": "{0} ? {2}f({3}) : {1}",
        "break_if_equal": "if ({0} == {1}) break;",
        ("div", Type.INDEX): "(unsigned_t){0} / (unsigned_t){1}",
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
        depths = range(1, len(kernel.loops) + 1)
        self._lines = [line for block in self.blocks[: len(depths) + 1] for line in block]
        self._shares = dict.fromkeys(depths, 1)
        """How many steps of each loop one unit takes."""
        crossing = kernel.crossing_loop() if len(stores) == 1 else None
        self._threads_a_unit = BLOCK if crossing else 1
        work = self._transposed(crossing) if crossing else self._coarsened(stores)
        signature = [
            "offset_t units",
            *(f"offset_t extent{depth}" for depth in depths),
            *(
                f"{'' if buffer is kernel.output else 'const '}{C_TYPES[buffer.dtype]}* __restrict__ {name}"
                for buffer, name in self.buffers.items()
            ),
            *(f"{_TYPES[expr.type]} {name}" for expr, name in self.parameters.items()),
        ]
        # What lies past the end repeats the last piece of work, so that no load needs a branch.
        unit = "blockIdx.x" if crossing else f"blockIdx.x * (unsigned_t){BLOCK} + threadIdx.x"
        body = [f"unsigned_t rest = min((unsigned_t)({unit}), (unsigned_t)units - 1);"]
        for depth, share in reversed(self._shares.items()):
            body.append(f"const unsigned_t span{depth} = ((unsigned_t)extent{depth} + {share - 1}) / {share};")
            divide = f" % span{depth}; rest /= span{depth}" if depth > 1 else ""
            body.append(f"const offset_t i{depth} = rest{divide};")
        body += work
        self._text = "\n".join([f'extern "C" __global__ void kernel({", ".join(signature)}) {{', *indented(body), "}"])
        exprs = walk(kernel.expressions)
        self._largest_constant = max(
            (abs(expr.detail) for expr in exprs if expr.op == "constant" and expr.type is Type.INDEX),
            default=0,
        )

    def _transposed(self, crossing: int) -> list[str]:
        """Print a tiled transpose: values are computed with a warp along one loop, and stored along the other."""
        innermost = len(self.kernel.loops)
        offset, value = self.kernel.stores[0]
        self._shares |= {crossing: _TILE, innermost: _TILE}

        def over_tile(along: int, across: int, action: str) -> list[str]:
            places = [
                f"const offset_t i{depth} = min(corner{depth} + {place}, extent{depth} - 1);"
                for depth, place in ((along, "lane"), (across, "row"))
            ]
            row = f"const int row = threadIdx.x / {_TILE} + u * {BLOCK // _TILE};"
            return _unrolled(_TILE * _TILE // BLOCK, [row, *places, *self._lines, action])

        return [
            f"__shared__ {_TYPES[value.type]} tile[{_TILE}][{_TILE + 1}];",
            f"const int lane = threadIdx.x % {_TILE};",
            *(f"const offset_t corner{depth} = i{depth} * {_TILE};" for depth in (crossing, innermost)),
            *over_tile(crossing, innermost, f"tile[row][lane] = {self.name(value)};"),
            "__syncthreads();",
            *over_tile(innermost, crossing, self.store(self.name(offset), "tile[lane][row]")),
        ]

    def _coarsened(self, stores: Sequence[str]) -> list[str]:
        """Print several loop bodies for each thread, all of which load before any computes.

        They lie far apart on the outermost loop that is long enough. A small or heavy kernel gets just one body.
        """
        kernel, count = self.kernel, _BODIES_A_THREAD if len(stores) == 1 else _BODIES_A_THREAD // 2
        long = [depth for depth, loop in enumerate(kernel.loops, 1) if loop.extent % count == 0 or loop.extent > 32]
        is_light = len(self._lines) <= _COARSEN_UP_TO_LINES and len(self.blocks) == len(kernel.loops) + 1
        if not long or not is_light or kernel.output.length < _COARSEN_FROM_ELEMENTS:
            return [*self._lines, *stores]
        depth = long[0]
        self._shares[depth] = count
        place = f"const offset_t i{depth} = min(first + u * (offset_t)span{depth}, extent{depth} - 1);"
        names = {self.name(expr): _TYPES[expr.type] for expr in walk(kernel.expressions) if expr.op == "load"}
        loads = {f"{type} {name}": f"loaded_{name}[u]" for name, type in names.items()}
        # Each loop has all the lines, and the compiler drops those that it does not need.
        loading = [*self._lines, *(f"loaded_{name}[u] = {name};" for name in names)]
        parts = (line.partition(" = ") for line in self._lines)
        computing = [f"{left} = {loads[left]};" if left in loads else left + sign + rest for left, sign, rest in parts]
        (start, _), (end, _) = kernel.stores[0], kernel.stores[-1]
        are_adjacent = len(stores) > 1 and (end - start).high == len(stores) - 1
        computing += self._interleaved_stores() if are_adjacent else stores
        return [
            f"const offset_t first = i{depth};",
            *(f"{type} loaded_{name}[{count}];" for name, type in names.items()),
            *_unrolled(count, [place, *loading]),
            *_unrolled(count, [place, *computing]),
        ]

    def _interleaved_stores(self) -> list[str]:
        """Print the stores of a pixel's channels. A warp swaps them around so that each store is contiguous."""
        offsets, values = zip(*self.kernel.stores, strict=True)
        count, type, start = len(values), values[0].type, self.name(offsets[0])
        lines = [
            f"__shared__ {_TYPES[type]} staged[{BLOCK * count}];",
            "const int lane = threadIdx.x % 32;",
            "__syncwarp();",
            *(f"staged[threadIdx.x * {count} + {n}] = {self.name(value)};" for n, value in enumerate(values)),
            "__syncwarp();",
        ]
        for n in range(count):
            offset = f"__shfl_sync(~0u, {start}, (lane + {32 * n}) / {count}) + (lane + {32 * n}) % {count}"
            lines.append(self.store(offset, f"staged[(threadIdx.x - lane) * {count} + lane + {32 * n}]"))
        return lines

    def sizes(self, count: int) -> tuple[int, list[int]]:
        """For a batch of that many items, return the number of threads and the kernel's first arguments."""
        extents = [loop.extent for loop in self.kernel.loops]
        extents[0] *= count
        units = math.prod(ceil_div(extent, share) for extent, share in zip(extents, self._shares.values(), strict=True))
        return units * self._threads_a_unit, [units, *extents]

    def needs_wide_offsets(self, count: int) -> bool:
        """Whether index arithmetic needs 64 bits. 32 are much faster, and safe while sums of sizes fit."""
        return max(self._largest_constant, *(count * buffer.length for buffer in self.buffers)) >= 2**29

    def source(self, wide: bool) -> str:
        """Return the kernel's source, with offsets of 64 bits if `wide`."""
        offset = "long long" if wide else "int"
        return f"typedef {offset} offset_t;\ntypedef unsigned {offset} unsigned_t;\n{self._text}\n"

    def parameter_values(self, wide: bool) -> list[Any]:
        """Return the kernel's last arguments, with their C types."""
        types = {Type.FLOAT: np.float32, Type.INT: np.int32, Type.INDEX: np.int64 if wide else np.int32}
        return [types[expr.type](expr.detail) for expr in self.parameters]

    def literal(self, value: float, type: Type) -> str:
        if type is not Type.FLOAT:
            return f"({_TYPES[type]})({value}LL)"
        if math.isfinite(value):
            return f"({value!r}f)"
        return f"__int_as_float({np.float32(value).view(np.int32)})"

    def load(self, buffer: Buffer, offset: str, type: Type) -> str:
        test = " != 0" if buffer.dtype == np.bool_ else ""
        return f"({_TYPES[type]})({self.buffers[buffer]}[{offset}]{test})"

    def store(self, offset: str, value: str) -> str:
        dtype = self.kernel.output.dtype
        test = " != 0" if dtype == np.bool_ else ""
        return f"b0[{offset}] = ({C_TYPES[dtype]})({value}{test});"

    def assignment(self, name: str, value: str, type: Type | None) -> str:
        return f"{_TYPES[type]} {name} = {value};" if type else f"{name} = {value};"

    def loop(self, counter: str, extent: str, body: Sequence[str]) -> list[str]:
        return [f"for (offset_t {counter} = 0; {counter} < {extent}; ++{counter}) {{", *indented(body), "}"]
