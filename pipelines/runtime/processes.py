"""Worker processes, which start only when a job is large enough to pay for them.

They are loky's: new interpreters on every system, which do not run the caller's script again, and to which lambdas and
a notebook's functions can be sent. Each imports this module first, so it must import nothing heavy.

Results come back through a pipe of our own. If a worker is killed in the middle of a message, that pipe ends once loky
has stopped the others, whereas loky would wait for ever on its own.
"""

import builtins
import contextlib
import gc
import itertools
import os
import pickle
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from gtpipe import _jit
from gtpipe.errors import GtpipeWarning, WorkerError
from gtpipe.perception.model import distributed_map
from gtpipe.perception.model.captures import result_of
from gtpipe.perception.model.distributed_map import OrderedMap
from gtpipe.pipelines.runtime.resources import captures_at_once, memory_limit, work_of

if TYPE_CHECKING:
    from multiprocessing.connection import Connection
    from multiprocessing.synchronize import Lock

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# Starting the workers takes about a second. That pays from this many frames in one pass over a source, or in all the
# passes over many small sources.
_FEWEST_FRAMES_IN_A_PASS = 1000
_FEWEST_FRAMES_IN_ALL = 5000
# With less of either, threads write or check the rows about as soon as processes could have started.
_FEWEST_ROWS = 512
_LEAST_WORK = 1 << 30
_MOST_ON_WINDOWS = 60
# Results are taken in order, so with fewer tasks one slow task would leave the other workers idle.
_TASKS_A_WORKER = 3
_SECONDS_BETWEEN_POLLS = 0.05
# Python's objects are several times the size of their pickle, and the work needs room too.
_MEMORY_A_PICKLED_BYTE = 16

_ENVIRONMENT = {
    # There is a worker for each core, so libraries need no threads of their own.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # Or a file in the current folder could stand in for a module that a worker starts with.
    "PYTHONSAFEPATH": "1",
    # loky would take a worker that loads numba and decodes large frames for a leaking one, and warn.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e15",
    # glibc keeps freed buffers for the next frame. Fresh ones cost a page fault for every 4 KiB.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}


class CannotSendError(Exception):
    """A function cannot be pickled, or the workers cannot unpickle it. Its work has to be done in this process."""


class _Message(Enum):
    """What a worker can send."""

    PROGRESS = auto()
    COMPILING = auto()
    OUTCOME = auto()


class _Task(NamedTuple):
    number: int
    item: Any
    future: "Future[None]"
    """It has the task's error, if any."""


class _Outcome(NamedTuple):
    """What a task sends back."""

    result: Any
    warnings: list[tuple[str, type[Warning]]]


class ProcessPool:
    """Up to `workers` processes. They end with `stop`, and also when this process ends, however that comes about."""

    def __init__(self, workers: int) -> None:
        self._most = min(workers, _MOST_ON_WINDOWS) if sys.platform == "win32" else workers
        self.workers = 0
        """How many are running."""
        self._held = contextlib.ExitStack()
        self._frames = self._compiling = 0
        self._tokens = itertools.count()
        self._outcomes: dict[int, _Outcome | None] = {}
        """Those that have arrived, by the number of their task."""
        self._warned: set[tuple[str, type[Warning]]] = set()

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """Return a block in which `distributed_map` uses the workers, and starts them for a large source."""
        try:
            with distributed_map.using(self.map_anywhere, lambda: self.workers, self._expect):
                yield
        finally:
            self.stop()

    def start(self, most: int | None = None) -> bool:
        """Make sure that workers are running, and no more than `most`. Returns False if there can be none."""
        count = min(self._most, most or self._most)
        if self.workers > count:
            self.stop()
        if not self.workers and count > 1:
            try:
                self._spawn(count)
            except Exception:  # as in a daemon process, a frozen program, or a sandbox without semaphores
                self.stop()
                self._most = 0
        return self.workers > 0

    def start_for(self, rows: int, row_bytes: int, tasks: int) -> bool:
        """Have as many workers as rows of that decoded size are worth and leave room for. Returns whether any run."""
        most = captures_at_once(self._most, row_bytes)
        if self.workers:
            return self.start(most)
        is_large = rows >= _FEWEST_ROWS and rows * work_of(row_bytes) >= _LEAST_WORK
        return is_large and tasks > 1 and self.start(min(most, tasks))

    def stop(self) -> None:
        """End the workers, whatever they are doing, and wait until they are gone."""
        self.workers = 0
        self._held.close()
        self._outcomes.clear()
        self._note_compiling(-self._compiling)

    def map(
        self,
        function: Callable[[_Item], _Result],
        items: Iterable[_Item],
        on_progress: Callable[[int], None] = lambda count: None,
    ) -> Iterator[_Result]:
        """Map in order on the running workers. `on_progress` gets what the function passes to `report_progress`.

        Each worker keeps its copy of the function from item to item. After an error, the tasks that follow it go on
        until `stop`.
        """
        from gtpipe.pipelines.runtime.pickling import pickled

        try:
            content = pickled(function)
        except Exception as error:
            raise CannotSendError(error) from error
        if len(content) * self.workers * _MEMORY_A_PICKLED_BYTE > memory_limit():
            raise CannotSendError("a copy for each would take too much memory")
        token, rest = next(self._tokens), iter(items)

        def submitted(item: _Item, content: bytes | None) -> _Task:
            number = next(self._tokens)
            return _Task(number, item, self._executor.submit(_perform, token, content, number, item))

        try:
            # The function can be large, so only the first tasks carry it. They nearly always reach every worker.
            pending = deque(submitted(item, content) for item in itertools.islice(rest, _TASKS_A_WORKER * self.workers))
            while pending:
                task = pending.popleft()
                outcome = self._wait(task, on_progress)
                pending.extend(submitted(item, None if outcome else content) for item in itertools.islice(rest, 1))
                outcome = outcome or self._wait(submitted(task.item, content), on_progress)
                assert outcome
                self._warn(outcome.warnings)
                yield outcome.result
        except BrokenExecutor as error:
            raise WorkerError(
                "A worker process was killed or crashed, most likely for lack of memory. "
                "Run the command again with fewer `workers=`."
            ) from error

    def map_anywhere(
        self, function: Callable[[_Item], _Result], items: Iterable[_Item], here: OrderedMap = builtins.map
    ) -> Iterator[_Result]:
        """Map on the workers if they run, there is something to share and the function can be sent, or else `here`."""
        rest = iter(items)
        undone = deque(itertools.islice(rest, 2 if self.workers else 0))

        def taken() -> Iterator[_Item]:
            yield from list(undone)
            for item in rest:
                undone.append(item)
                yield item

        if len(undone) == 2:
            with contextlib.suppress(CannotSendError):
                for result in self.map(function, taken()):
                    undone.popleft()
                    yield result
        yield from here(function, itertools.chain(undone, rest))

    def _expect(self, frames: int) -> None:
        self._frames += frames
        if frames >= _FEWEST_FRAMES_IN_A_PASS or self._frames >= _FEWEST_FRAMES_IN_ALL:
            self.start()

    def _spawn(self, count: int) -> None:
        import multiprocessing

        import loky

        if getattr(sys, "frozen", False):
            raise RuntimeError("There is no interpreter to start.")
        # Only this process can write to the lifeline, so the workers read its end when this process is gone.
        lifeline, own_lifeline = multiprocessing.Pipe(duplex=False)
        self._messages, messages = multiprocessing.Pipe(duplex=False)
        for end in (lifeline, own_lifeline, self._messages, messages):
            self._held.enter_context(end)
        context = loky.backend.get_context("loky")
        self._executor = loky.ProcessPoolExecutor(
            count,
            context=context,
            initializer=_become_worker,
            initargs=(lifeline, messages, context.Lock()),
            env=_ENVIRONMENT,
        )
        self._held.callback(self._executor.shutdown, kill_workers=True)
        with _ctrl_c_held_back():
            first = self._executor.submit(os.getpid)
        result_of(first)
        messages.close()  # so that the pipe ends with the last worker
        self.workers = count

    def _wait(self, task: _Task, on_progress: Callable[[int], None]) -> _Outcome | None:
        """Return a task's outcome, and until then pass on what the workers report."""
        while True:
            has_outcome = task.number in self._outcomes
            if task.future.done() and not has_outcome:
                task.future.result()
            # All that has come is read, since a worker waits while the pipe is full.
            match self._receive(0 if has_outcome else _SECONDS_BETWEEN_POLLS):
                case _Message.OUTCOME, (number, outcome):
                    self._outcomes[number] = outcome
                case _Message.PROGRESS, count:
                    on_progress(count)
                case _Message.COMPILING, change:
                    self._note_compiling(change)
                case None if has_outcome:
                    return self._outcomes.pop(task.number)

    def _receive(self, seconds: float) -> tuple[_Message, Any] | None:
        """Return the next message, if one comes in that time."""
        try:
            content = self._messages.recv_bytes() if self._messages.poll(seconds) else None
        except (EOFError, OSError) as error:
            raise BrokenExecutor from error
        return pickle.loads(content) if content else None

    def _note_compiling(self, change: int) -> None:
        self._compiling += change
        if change:
            _jit.announce(change)

    def _warn(self, issued: Iterable[tuple[str, type[Warning]]]) -> None:
        """Issue each of the workers' warnings once."""
        for warning in issued:
            if warning not in self._warned:
                self._warned.add(warning)
                warnings.warn(*warning, stacklevel=2)


@contextlib.contextmanager
def _ctrl_c_held_back() -> Iterator[None]:
    """Block Ctrl-C in this thread. New processes inherit that, so they print no traceback while they start."""
    if sys.platform == "win32":
        yield
        return
    from multiprocessing import resource_tracker

    resource_tracker.ensure_running()  # now, since starting it unblocks the signal
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


# In a worker

_messages: "Connection"
_sending: "Lock"
"""All workers share the pipe, and take this lock to write to it."""
_loaded: dict[int, Callable[[Any], Any]] = {}
"""The function that was called last, by its token."""


def report_progress(count: int) -> None:
    """From a function that `ProcessPool.map` runs, report that this many more things are done."""
    _send(_Message.PROGRESS, count)


def _send(kind: _Message, content: object) -> None:
    import cloudpickle

    message = cloudpickle.dumps((kind, content))
    with _sending:
        _messages.send_bytes(message)


def _become_worker(lifeline: "Connection", messages: "Connection", sending: "Lock") -> None:
    global _messages, _sending
    _messages, _sending = messages, sending
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to all, and the parent acts on it
    gc.set_threshold(20_000)  # parsing one frame's JSON makes more objects than the default allows
    threading.Thread(target=_end_with_parent, args=[lifeline], daemon=True).start()


def _end_with_parent(lifeline: "Connection") -> None:
    with contextlib.suppress(EOFError, OSError):
        lifeline.recv_bytes()
    os._exit(1)


def _perform(token: int, content: bytes | None, task: int, item: object) -> None:
    _send(_Message.OUTCOME, (task, _outcome(token, content, item)))


def _outcome(token: int, content: bytes | None, item: object) -> _Outcome | None:
    """Call the function that `token` names. Returns None if this worker lacks it and `content` does not bring it."""
    with (
        warnings.catch_warnings(record=True, action="always", category=GtpipeWarning) as caught,
        _jit.watching(lambda change: _send(_Message.COMPILING, change)),
    ):
        if token not in _loaded:
            if content is None:
                return None
            _loaded.clear()
            try:
                _loaded[token] = pickle.loads(content)
            except MemoryError:
                raise
            except Exception as error:  # a user's object may run any code while it is unpickled
                raise CannotSendError(str(error)) from None
            gc.freeze()  # the collector need not look at the modules and the source again and again
        result = _loaded[token](item)
    return _Outcome(result, [(str(each.message), each.category) for each in caught])
