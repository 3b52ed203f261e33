"""SIMD vectors for hand-written numba kernels. LLVM maps one to as many registers as the processor needs.

Left to itself, LLVM vectorises no float reduction and keeps no tile of a matrix product in registers.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from gtpipe.sentis.cpu.emitter import emit_prefetch
from gtpipe.sentis.graph.expr import Expr, Type, make, walk
from gtpipe.sentis.ops.reductions import COMBINE

LANES = 16

_INT32 = ir.IntType(32)
_NUMBA_TYPES = {Type.FLOAT: types.float32, Type.INT: types.int32, Type.BOOL: types.boolean}
_LLVM_TYPES = {Type.FLOAT: ir.FloatType(), Type.INT: _INT32, Type.BOOL: ir.IntType(1)}
_INSTRUCTIONS = {"and": "and_", "or": "or_", "not": "not_", "shr": "ashr"}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "=="}


class _Lanes(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any, count: int) -> None:
        self.element, self.count = element, count
        super().__init__(f"Lanes({element}, {count})")


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: _Lanes) -> None:
        super().__init__(manager, lanes, ir.VectorType(_LLVM_TYPES[_type_of(lanes)], lanes.count))


def _type_of(kind: Any) -> Type:
    kind = getattr(kind, "element", kind)
    if isinstance(kind, types.Float):
        return Type.FLOAT
    return Type.INT if isinstance(kind, types.Integer) else Type.BOOL


def _numbers(values: Sequence[int]) -> Any:
    return ir.Constant(ir.VectorType(_INT32, len(values)), list(values))


def _splat(builder: Any, value: Any, count: int) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, count)(None), value, _INT32(0))
    return builder.shuffle_vector(vector, vector, _numbers([0] * count))


def _call(builder: Any, name: str, vector: Any, result: Any, args: Sequence[Any], suffix: str = "") -> Any:
    """Call the LLVM intrinsic of that name for this type of vector."""
    name = f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}{suffix}"
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def _argument(position: int, type: Type) -> Expr:
    return make("argument", type, (), position)


def _emit(builder: Any, root: Expr, arguments: Sequence[Any], count: int) -> Any:
    """Emit the instructions that compute `root` in every lane."""
    values: dict[Expr, Any] = {}
    for expr in walk([root]):
        args, vector = [values[arg] for arg in expr.args], ir.VectorType(_LLVM_TYPES[expr.type], count)
        of_floats = bool(args) and expr.args[-1].type is Type.FLOAT
        if expr.op == "argument":
            value = arguments[expr.detail]
        elif expr.op == "constant":
            value = vector([expr.detail] * count)
        elif expr.op in _COMPARISONS:
            value = (builder.fcmp_ordered if of_floats else builder.icmp_signed)(_COMPARISONS[expr.op], *args)
        elif expr.op in ("reinterpret", "convert"):
            value = (builder.bitcast if expr.op == "reinterpret" else builder.sitofp)(args[0], vector)
        elif expr.op == "fma":
            value = _call(builder, "fma", vector, vector, args)
        elif of_floats and expr.op != "select":
            value = getattr(builder, f"f{expr.op}")(*args)
        else:
            value = getattr(builder, _INSTRUCTIONS.get(expr.op, expr.op))(*args)
        values[expr] = value
    return values[root]


def lanewise(formula: Callable[..., Expr]) -> Any:
    """Turn `formula` into a function of vectors. A number fills every lane; a constant string arrives as it is."""

    def typed(typing_context: Any, *kinds: Any) -> Any:
        count = max(kind.count for kind in kinds if isinstance(kind, _Lanes))
        root = formula(
            *(
                kind.literal_value if isinstance(kind, types.StringLiteral) else _argument(position, _type_of(kind))
                for position, kind in enumerate(kinds)
            )
        )

        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            vectors = [
                value
                if isinstance(kind, _Lanes | types.StringLiteral)
                else _splat(builder, context.cast(builder, value, kind, _NUMBA_TYPES[_type_of(kind)]), count)
                for kind, value in zip(kinds, cgutils.unpack_tuple(builder, args[0]), strict=True)
            ]
            return _emit(builder, root, vectors, count)

        return _Lanes(_NUMBA_TYPES[root.type], count)(types.StarArgTuple.from_types(kinds)), build

    return intrinsic(prefer_literal=True)(typed)


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def splat(typing_context: Any, value: Any, count: Any) -> Any:
    """Fill `count` lanes with a float32 or an int32."""
    element = _NUMBA_TYPES[_type_of(value)]

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _splat(builder, args[0], count.literal_value)

    return _Lanes(element, count.literal_value)(element, count), build


@intrinsic  # type: ignore[untyped-decorator]
def lane_numbers(typing_context: Any) -> Any:
    """Make the vector 0, 1, 2, ..."""
    return _Lanes(types.int32, LANES)(), lambda *_: _numbers(range(LANES))


@intrinsic  # type: ignore[untyped-decorator]
def first_lane(typing_context: Any, vector: Any) -> Any:
    return vector.element(vector), lambda context, builder, _, args: builder.extract_element(args[0], _INT32(0))


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def reduce_lanes(typing_context: Any, combine: Any, vector: Any) -> Any:
    """Combine all lanes, and put the result in every lane."""
    root = COMBINE[combine.literal_value](_argument(0, _type_of(vector)), _argument(1, _type_of(vector)))

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total = args[1]
        for bit in range(vector.count.bit_length() - 1):
            partners = _numbers([lane ^ 1 << bit for lane in range(vector.count)])
            total = _emit(builder, root, [total, builder.shuffle_vector(total, total, partners)], vector.count)
        return total

    return vector(combine, vector), build


def _place(context: Any, builder: Any, signature: Any, args: Any) -> tuple[Any, Any, Any]:
    """For (array, offset, count, vector), return the address, whether `count` covers all lanes, and their mask."""
    array, offset, count, vector = args
    data = context.make_array(signature.args[0])(context, builder, array).data
    address = builder.bitcast(builder.gep(data, [offset]), vector.type.as_pointer())
    lanes = vector.type.count
    mask = builder.icmp_signed("<", _numbers(range(lanes)), _splat(builder, builder.trunc(count, _INT32), lanes))
    return address, builder.icmp_signed(">=", count, count.type(lanes)), mask


@intrinsic  # type: ignore[untyped-decorator]
def read(typing_context: Any, array: Any, offset: Any, count: Any, rest: Any) -> Any:
    """Load up to `count` values from a flat offset of a contiguous array. The other lanes come from `rest`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, whole, mask = _place(context, builder, signature, args)
        vector = args[3].type
        result = cgutils.alloca_once(builder, vector)
        # Some processors have no masked loads, and LLVM makes a branch for each lane.
        with builder.if_else(whole, likely=True) as (every_lane, some_lanes):
            with every_lane:
                builder.store(builder.load(address, align=4), result)
            with some_lanes:
                masked = _call(builder, "masked.load", vector, vector, [address, _INT32(4), mask, args[3]], ".p0")
                builder.store(masked, result)
        return builder.load(result)

    return rest(array, types.int64, types.int64, rest), build


@intrinsic  # type: ignore[untyped-decorator]
def write(typing_context: Any, array: Any, offset: Any, count: Any, vector: Any) -> Any:
    """Store up to `count` lanes from a flat offset of a contiguous array."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, whole, mask = _place(context, builder, signature, args)
        with builder.if_else(whole, likely=True) as (every_lane, some_lanes):
            with every_lane:
                builder.store(args[3], address, align=4)
            with some_lanes:
                _call(builder, "masked.store", args[3].type, ir.VoidType(), [args[3], address, _INT32(4), mask], ".p0")
        return context.get_dummy_value()

    return types.none(array, types.int64, types.int64, vector), build


@intrinsic  # type: ignore[untyped-decorator]
def even_lanes(typing_context: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.shuffle_vector(args[0], args[0], _numbers(range(0, vector.count, 2)))

    return _Lanes(vector.element, vector.count // 2)(vector), build


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(typing_context: Any, array: Any, offset: Any) -> Any:
    """Start fetching the cache line at a flat offset, which may be out of bounds."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, args[0]).data
        emit_prefetch(builder, builder.gep(data, [args[1]]))
        return context.get_dummy_value()

    return types.none(array, types.int64), build
