"""What generated kernels are written against: llvmlite's builder, with loops, memory and conversions added.

A kernel's body emits LLVM instructions itself. That compiles several times as fast as Python whose types numba has to
infer. It also lets loads be marked as never touching what is stored, without which no loop is vectorised. That holds
because a kernel writes only its output and never reads it.

Types go by NumPy's names, and addresses are int64 values.
"""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

_FLOATS = {"float32": ir.FloatType(), "float64": ir.DoubleType()}
_INTEGERS = {f"{sign}int{bits}": ir.IntType(bits) for sign in ("", "u") for bits in (8, 16, 32, 64)}
_TYPES = {"bool": ir.IntType(1), **_INTEGERS, **_FLOATS}


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, kind, name), args)


def emit_prefetch(builder: Any, pointer: Any) -> None:
    """Start fetching the cache line at a pointer, which may be out of bounds."""
    how = map(_TYPES["int32"], (0, 2, 1))  # to read, into the second-level cache, as data
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, *how)


class Emitter(ir.IRBuilder):  # type: ignore[misc]
    """Emits the instructions of one kernel."""

    def __init__(self, block: Any) -> None:
        super().__init__(block)
        self._loop_ends: list[Any] = []
        module = self.module
        domain = module.add_metadata([ir.MetaDataString(module, "gtpipe")])
        self._output = module.add_metadata([module.add_metadata([ir.MetaDataString(module, "gtpipe.output"), domain])])

    def number(self, value: float, type: str) -> Any:
        """Make a constant."""
        return _TYPES[type](value)

    def convert(self, value: Any, type: str, is_unsigned: bool = False) -> Any:
        """Convert a value that the new type can hold. Anything but 0 becomes true."""
        old, new = value.type, _TYPES[type]
        is_float, is_unsigned = old in _FLOATS.values(), is_unsigned or old == _TYPES["bool"]
        if type == "bool":
            return (self.fcmp_unordered if is_float else self.icmp_signed)("!=", value, old(0))
        if is_float and type in _FLOATS:
            return (self.fptrunc if type == "float32" else self.fpext)(value, new)
        if is_float:
            return (self.fptoui if type.startswith("u") else self.fptosi)(value, new)
        if type in _FLOATS:
            return (self.uitofp if is_unsigned else self.sitofp)(value, new)
        return (self.trunc if new.width < old.width else self.zext if is_unsigned else self.sext)(value, new)

    def reinterpret(self, value: Any, type: str) -> Any:
        """Read a value's bits as another type."""
        return self.bitcast(value, _TYPES[type])

    def _element(self, address: Any, offset: Any, type: Any) -> Any:
        return self.gep(self.inttoptr(address, type.as_pointer()), [offset], inbounds=True)

    def read(self, address: Any, offset: Any, type: str) -> Any:
        """Load `address[offset]` from an input."""
        value = self.load(self._element(address, offset, _TYPES[type]), align=1)
        value.set_metadata("noalias", self._output)
        return value

    def read_word(self, address: Any, offset: Any, type: str) -> Any:
        """Load from an offset in bytes."""
        pointer = self.bitcast(self._element(address, offset, _TYPES["uint8"]), _TYPES[type].as_pointer())
        value = self.load(pointer, align=1)
        value.set_metadata("noalias", self._output)
        return value

    def write(self, address: Any, offset: Any, value: Any) -> None:
        """Store `address[offset] = value` in the output."""
        self.store(value, self._element(address, offset, value.type), align=1).set_metadata("alias.scope", self._output)

    def prefetch(self, address: Any, offset: Any) -> None:
        """Start fetching the cache line at an offset in bytes."""
        emit_prefetch(self, self.inttoptr(self.add(address, offset), _TYPES["uint8"].as_pointer()))

    def variable(self, value: Any) -> Any:
        """Allocate a place for `load` and `store`, and put a first value in it."""
        with self.goto_entry_block():
            place = self.alloca(value.type)
        self.store(value, place)
        return place

    def table(self, length: int, type: str) -> Any:
        """Allocate an array on the stack."""
        with self.goto_entry_block():
            table = self.alloca(_TYPES[type], length)
        table.align = 64
        return table

    def get(self, table: Any, at: Any) -> Any:
        """Load `table[at]`."""
        return self.load(self.gep(table, [at], inbounds=True))

    def get_half(self, table: Any, at: Any, half: int) -> Any:
        """Load the low (0) or the high (1) half of an int64 in a table."""
        halves = self.bitcast(table, _TYPES["int32"].as_pointer())
        return self.get(halves, self.add(self.add(at, at, flags=["nsw"]), at.type(half), flags=["nsw"]))

    def set(self, table: Any, at: Any, value: Any) -> None:
        """Store `table[at] = value`."""
        self.store(value, self.gep(table, [at], inbounds=True))

    def range(self, start: Any, stop: Any, step: int = 1, may_be_empty: bool = False) -> Iterator[Any]:
        """Emit a loop. This yields its counter once, and what is emitted meanwhile is its body.

        LLVM copies the loops around one that may be empty, which takes time to compile.
        """
        place, body, end = self.variable(start), self.append_basic_block(), self.append_basic_block()
        self.cbranch(self.icmp_signed("<", start, stop) if may_be_empty else self.number(True, "bool"), body, end)
        self.position_at_end(body)
        self._loop_ends.append(end)
        counter = self.load(place)
        yield counter
        following = self.add(counter, counter.type(step), flags=["nsw"])
        self.store(following, place)
        self.cbranch(self.icmp_signed("<", following, stop), body, end)
        self.position_at_end(self._loop_ends.pop())

    def break_if(self, condition: Any) -> None:
        """Leave the innermost loop if the condition holds."""
        with self.if_then(condition):
            self.branch(self._loop_ends[-1])

    def equal(self, a: Any, b: Any) -> Any:
        """Test integers or floats for equality."""
        return (self.fcmp_ordered if a.type in _FLOATS.values() else self.icmp_signed)("==", a, b)

    def least(self, a: Any, b: Any) -> Any:
        """Take the smaller integer."""
        return self.select(self.icmp_signed("<", b, a), b, a)

    def quotient(self, a: Any, b: Any) -> Any:
        """Divide int32s toward zero, with 0 where b is 0. That is exact in float64, which vectorises."""
        by_zero = self.equal(b, b.type(0))
        exact = self.fdiv(*(self.convert(each, "float64") for each in (a, self.select(by_zero, b.type(1), b))))
        by_minus_one = self.equal(b, b.type(-1))  # which may overflow
        return self.select(by_zero, b, self.select(by_minus_one, self.neg(a), self.convert(exact, "int32")))

    def math(self, name: str, *args: Any) -> Any:
        """Call LLVM's function of that name on float32s."""
        return _call(self, f"llvm.{name}.f32", _TYPES["float32"], *args)

    def library(self, is_needed: Any, otherwise: Any, name: str, *args: Any) -> Any:
        """Call the C library's function of that name on float32s, but only if it is needed."""
        result = self.variable(otherwise)
        with self.if_then(is_needed):
            self.store(_call(self, f"{name}f", _TYPES["float32"], *args), result)
        return self.load(result)


def _tune(function: Any, features: str) -> None:
    """On x86, let a function use AVX-512, which LLVM avoids unless told, and keep gather instructions out of it.

    Microcode makes those twice as slow as loads on the Xeons before Sapphire Rapids, which is the first with AMX.
    """
    if "+avx2" in features:
        if "+amx-tile" not in features and binding.llvm_version_info >= (18,):  # an older one lacks the setting
            features += ",+prefer-no-gather"
        # llvmlite's own `add` knows only the attributes that have no value.
        set.add(function.attributes, f'"target-features"="{features}"')
        set.add(function.attributes, '"prefer-vector-width"="512"')


def emitted(body: Callable[..., None]) -> Any:
    """Turn `body(emitter, first, last, parted, words)` into a function of four int64s that numba can call.

    The body runs only if `first` is less than `last`.
    """

    def typed(typing_context: Any, first: Any, last: Any, parted: Any, words: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            _tune(builder.function, context.codegen().magic_tuple()[2])
            emitter = Emitter(builder.block)
            with emitter.if_then(emitter.icmp_signed("<", args[0], args[1])):
                body(emitter, *args)
            builder.position_at_end(emitter.block)
            return context.get_dummy_value()

        return types.none(*[types.int64] * 4), build

    return intrinsic(typed)
