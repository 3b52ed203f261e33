"""The threads that share one large kernel. numba's `parallel=True` survives neither forks nor threads.

Waking a Python thread takes as long as many kernels do. So the helpers wait for work in compiled code, without the
GIL, and sleep only after a millisecond or so of none. They and the caller take parts of a job from the board,
a shared array of int64.
"""

import atexit
import ctypes
import functools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import xxhash
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from gtpipe._jit import compile_kernel, kernel
from gtpipe.sentis.storage import HostArray

# Places on the board. The two counters have cache lines of their own.
_THUNK, _KERNEL, _ARGUMENTS, _UNITS, _PARTS, _FAILED, _YIELD, _CLOSED = range(8)
_UNCLAIMED, _UNFINISHED = 16, 32

_PARTS_A_THREAD = 4
_IDLE_SPINS = 4000
_WORD = ir.IntType(64)


@intrinsic  # type: ignore[untyped-decorator]
def _atomic(typing_context: Any, operation: Any, board: Any, place: Any, value: Any) -> Any:
    """Apply LLVM's atomic "add", "xchg" or "load" to a place of the board, and return the old value."""
    if not isinstance(operation, types.StringLiteral):
        return None

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.gep(context.make_array(board)(context, builder, args[1]).data, [args[2]])
        if operation.literal_value == "load":
            return builder.load_atomic(address, "seq_cst", 8)
        return builder.atomic_rmw(operation.literal_value, address, args[3], "seq_cst")

    return types.int64(operation, board, types.int64, types.int64), build


@intrinsic  # type: ignore[untyped-decorator]
def _call(typing_context: Any, address: Any, *words: Any) -> Any:
    """Call the C function at an address, which takes int64s and returns an int."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(32), [_WORD] * len(words))
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), cgutils.unpack_tuple(builder, args[1]))

    return types.int32(types.int64, types.StarArgTuple.from_types([types.int64] * len(words))), build


@intrinsic  # type: ignore[untyped-decorator]
def _publish(typing_context: Any, arguments: Any) -> Any:
    """Return the addresses of a C function `thunk(kernel, arguments, start, stop)` and of its `arguments`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        stored, kinds = cgutils.alloca_once_value(builder, args[0]), (types.int64, types.int64, *arguments)
        thunk = ir.Function(builder.module, ir.FunctionType(ir.IntType(32), [_WORD] * 4), "thunk")
        thunk.linkage = "internal"
        inner = ir.IRBuilder(thunk.append_basic_block())
        callee = inner.inttoptr(thunk.args[0], context.call_conv.get_function_type(types.none, kinds).as_pointer())
        values = cgutils.unpack_tuple(inner, inner.load(inner.inttoptr(thunk.args[1], stored.type)))
        status, _ = context.call_conv.call_function(inner, callee, types.none, kinds, [*thunk.args[2:], *values])
        inner.ret(inner.zext(status.is_error, ir.IntType(32)))
        return cgutils.pack_array(builder, [builder.ptrtoint(pointer, _WORD) for pointer in (thunk, stored)])

    return types.UniTuple(types.int64, 2)(arguments), build


@register_jitable  # type: ignore[untyped-decorator]
def _do_a_part(board: HostArray) -> bool:
    """Take one part of the job and run it. Return False if none is left.

    The job is read only after a part is taken, since it cannot end or change while one is unfinished.
    """
    if _atomic("load", board, _UNCLAIMED, 0) <= 0:
        return False
    left = _atomic("add", board, _UNCLAIMED, -1)
    if left <= 0:
        return False
    units, parts = board[_UNITS], board[_PARTS]
    start, stop = units * (parts - left) // parts, units * (parts - left + 1) // parts
    if _call(board[_THUNK], board[_KERNEL], board[_ARGUMENTS], start, stop):
        board[_FAILED] = 1
    _atomic("add", board, _UNFINISHED, -1)
    return True


@kernel("void(int64[::1])")
def _help(board: HostArray) -> None:
    """Run parts of jobs until there has been none for a while."""
    idle = 0
    while idle < _IDLE_SPINS and not _atomic("load", board, _CLOSED, 0):
        if _do_a_part(board):
            idle = 0
        else:
            idle += 1
            _call(board[_YIELD])


@functools.cache
def _leader(argument_types: str) -> Callable[..., None]:
    """Compile the function that posts a job on the board and works on it until all its parts are done."""

    def lead(board: HostArray, address: int, units: int, parts: int, arguments: Any) -> None:
        board[_THUNK], board[_ARGUMENTS] = _publish(arguments)
        board[_KERNEL], board[_UNITS], board[_PARTS] = address, units, parts
        board[_UNFINISHED], board[_FAILED] = parts, 0
        _atomic("xchg", board, _UNCLAIMED, parts)
        while _atomic("load", board, _UNFINISHED, 0):
            if not _do_a_part(board):
                _call(board[_YIELD])
        if board[_FAILED]:
            raise MemoryError  # which is all that a kernel can raise

    lead.__qualname__ = f"lead_{xxhash.xxh3_64_hexdigest(argument_types.encode())}"
    return compile_kernel(lead, f"void(int64[::1], int64, int64, int64, Tuple(({argument_types},)))")


def _yield_address() -> int:
    """Return the address of the system's function that lets another thread have this core."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class _Pool:
    """The helper threads, and the board that they watch."""

    def __init__(self, threads: int) -> None:
        self.board, self.in_use = np.zeros(_UNFINISHED + 16, np.int64), threading.Lock()
        self.board[_YIELD] = _yield_address()
        # Compiled here, since a helper that was compiling during a fork would leave the child a lock that is held.
        _help(np.ones_like(self.board))
        self._sleepers = deque[threading.Lock]()
        self._helpers = [
            threading.Thread(target=self._serve, name="gtpipe-kernel", daemon=True) for _ in range(threads - 1)
        ]
        for helper in self._helpers:
            helper.start()
        atexit.register(self._close)

    def _serve(self) -> None:
        alarm = threading.Lock()
        alarm.acquire()
        while True:
            _help(self.board)
            self._sleepers.append(alarm)
            if self.board[_CLOSED]:
                return
            alarm.acquire()

    def wake(self, helpers: int) -> None:
        """Wake sleeping helpers until this many are looking for work."""
        while len(self._sleepers) > len(self._helpers) - helpers:
            self._sleepers.pop().release()

    def _close(self) -> None:
        """Stop the helpers. One that left compiled code while Python was shutting down would crash it."""
        self.board[_CLOSED] = 1
        self.wake(len(self._helpers))
        for helper in self._helpers:
            helper.join()


@functools.cache
def _pool(process_id: int, threads: int) -> _Pool:
    """Return this process's pool. A forked child gets a new one, since it inherits none of the threads."""
    return _Pool(threads)


def sharing(compiled: Any, argument_types: str) -> Callable[[int, int, int, tuple[Any, ...]], None]:
    """Return a function that runs a compiled `kernel(start, stop, *arguments)` on some of a pool's threads."""
    (result,) = compiled.overloads.values()
    address, lead = result.library.get_pointer_to_function(result.fndesc.llvm_func_name), _leader(argument_types)

    def run(pool_size: int, threads: int, units: int, arguments: tuple[Any, ...]) -> None:
        pool = _pool(os.getpid(), pool_size)
        if not pool.in_use.acquire(blocking=False):  # another caller is keeping the cores busy
            compiled(0, units, *arguments)
            return
        try:
            pool.wake(threads - 1)
            lead(pool.board, address, units, min(units, threads * _PARTS_A_THREAD), arguments)
        finally:
            pool.in_use.release()

    return run
