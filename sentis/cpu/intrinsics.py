"""What generated kernels import: typed operations on raw addresses that LLVM can vectorise.

numba's own arrays wrap negative indices and may alias each other, and either stops a loop from being
vectorised. Here loads and stores are marked as never touching the same memory, which holds because a kernel
writes only its output and never reads it.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


def _output_scope(module: Any) -> Any:
    domain = module.add_metadata([ir.MetaDataString(module, "gtpipe")])
    return module.add_metadata([module.add_metadata([ir.MetaDataString(module, "gtpipe.output"), domain])])


def _element(builder: Any, address: Any, offset: Any, element_type: Any) -> Any:
    return builder.gep(builder.inttoptr(address, element_type.as_pointer()), [offset], inbounds=True)


@intrinsic  # type: ignore[untyped-decorator]
def tune(typing_context: Any) -> Any:
    """On x86, let the kernel use AVX-512, which LLVM avoids unless told, and keep gather instructions out of it.

    Microcode makes those twice as slow as loads on the Xeons before Sapphire Rapids, which is the first with AMX.
    """

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        features = context.codegen().magic_tuple()[2]
        if "+avx2" in features:
            features += "" if "+amx-tile" in features else ",+prefer-no-gather"
            # llvmlite's own `add` knows only the attributes that have no value.
            set.add(builder.function.attributes, f'"target-features"="{features}"')
            set.add(builder.function.attributes, '"prefer-vector-width"="512"')
        return context.get_dummy_value()

    return types.none(), build


@intrinsic  # type: ignore[untyped-decorator]
def load(typing_context: Any, address: Any, offset: Any, element: Any) -> Any:
    """Load `address[offset]`, as the numba type `element`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _element(builder, args[0], args[1], context.get_value_type(signature.return_type))
        value = builder.load(pointer, align=1)
        value.set_metadata("noalias", _output_scope(builder.module))
        return value

    return element.instance_type(types.int64, types.int64, element), build


@intrinsic  # type: ignore[untyped-decorator]
def store(typing_context: Any, address: Any, offset: Any, value: Any) -> Any:
    """Store `address[offset] = value`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        stored = builder.store(args[2], _element(builder, args[0], args[1], args[2].type), align=1)
        stored.set_metadata("alias.scope", _output_scope(builder.module))
        return context.get_dummy_value()

    return types.none(types.int64, types.int64, value), build


def emit_prefetch(builder: Any, pointer: Any) -> None:
    """Emit LLVM's prefetch of a pointer."""
    operands = [pointer, *map(cgutils.int32_t, (0, 2, 1))]  # to read, into the second-level cache, as data
    kind = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
    builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"), operands)


@intrinsic  # type: ignore[untyped-decorator]
def fetch(typing_context: Any, address: Any) -> Any:
    """Start fetching the cache line at an address, which may be out of bounds."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        emit_prefetch(builder, builder.inttoptr(args[0], cgutils.voidptr_t))
        return context.get_dummy_value()

    return types.none(types.int64), build


@intrinsic  # type: ignore[untyped-decorator]
def table(typing_context: Any, length: Any, element: Any) -> Any:
    """Allocate an array on the stack."""
    if not isinstance(length, types.IntegerLiteral):
        return None

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_data_type(element.instance_type), length.literal_value)

    return types.CPointer(element.instance_type)(length, element), build


@intrinsic  # type: ignore[untyped-decorator]
def select(typing_context: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """Compute `if_true if condition else if_false`, without a branch."""
    result = types.unliteral(if_true)
    return result(types.boolean, result, result), lambda context, builder, signature, args: builder.select(*args)


@intrinsic  # type: ignore[untyped-decorator]
def quotient(typing_context: Any, dividend: Any, divisor: Any) -> Any:
    """Divide int64s toward zero. The result is 0 where the divisor is 0."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        zero, one = args[1].type(0), args[1].type(1)
        by_zero = builder.icmp_signed("==", args[1], zero)
        return builder.select(by_zero, zero, builder.sdiv(args[0], builder.select(by_zero, one, args[1])))

    return types.int64(types.int64, types.int64), build


@intrinsic  # type: ignore[untyped-decorator]
def llvm(typing_context: Any, name: Any, value: Any) -> Any:
    """Call the LLVM intrinsic of that name on one float32."""
    if not isinstance(name, types.StringLiteral):
        return None

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        function = builder.module.declare_intrinsic(f"llvm.{name.literal_value}", [args[1].type])
        return builder.call(function, [args[1]])

    return types.float32(name, types.float32), build


@intrinsic  # type: ignore[untyped-decorator]
def fma(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """Compute `a * b + c`, rounded once."""
    return a(a, b, c), lambda context, builder, signature, args: builder.fma(*args)


@intrinsic  # type: ignore[untyped-decorator]
def reinterpret(typing_context: Any, value: Any) -> Any:
    """Read a float32's bits as an int32, or the reverse."""
    result = types.int32 if value == types.float32 else types.float32
    return result(value), lambda context, builder, _, args: builder.bitcast(args[0], context.get_value_type(result))
