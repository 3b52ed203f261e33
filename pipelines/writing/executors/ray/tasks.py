"""Calling one function on many items, as Ray tasks. Ray places them and retries those whose worker dies."""

import contextlib
import itertools
import pickle
import secrets
import sys
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

from gtpipe._version import __version__
from gtpipe.errors import ClusterError, GtpipeError, GtpipeWarning
from gtpipe.perception.io.buckets.bucket import BucketError
from gtpipe.pipelines.writing.executors.ray.connection import import_ray

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_RETRIES = 3
_GRACE_SECONDS = 1
_CANCEL_SECONDS = 30
_RECOUNT_SECONDS = 5

_loaded: dict[str, Callable[[Any], Any]] = {}
"""On a worker, the function that it ran last, with all that this has compiled and cached."""


class _Outcome(NamedTuple):
    result: Any
    error: BaseException | None = None
    warnings: Sequence[str] = ()


class Tasks:
    """`most` gives the number of tasks that may be in flight. It is asked again as the cluster grows or shrinks."""

    def __init__(self, most: Callable[[], int], warn: Callable[[str], None], reuses_workers: bool = True) -> None:
        self._ray, self._most, self._warn = import_ray(), most, warn
        self._remote = self._ray.remote(max_retries=_RETRIES, max_calls=0 if reuses_workers else 1)(_entry())

    def run(
        self,
        function: Callable[[_Item], _Result],
        items: Iterable[tuple[_Item, Mapping[str, Any]]],
        *,
        in_order: bool = True,
        carried: Iterable[ModuleType] = (),
    ) -> Generator[_Result, None, None]:
        """Each item comes with its task's options. Closing the generator ends the tasks that are left.

        Workers need not have the modules in `carried`.
        """
        ray, token = self._ray, secrets.token_hex(8)
        # In a list, or Ray would fetch it for every task.
        shared = [ray.put(pickled(function, carried))]
        submitted = (
            self._remote.options(**options).remote(__version__, token, shared, pickled(item)) for item, options in items
        )
        flying: list[Any] = []
        most, counted = self._most(), time.monotonic()
        try:
            while True:
                if time.monotonic() - counted > _RECOUNT_SECONDS:
                    most, counted = self._most(), time.monotonic()
                flying.extend(itertools.islice(submitted, max(most - len(flying), 0)))
                if not flying:
                    return
                for ready in ray.wait(flying[:1] if in_order else flying, timeout=_RECOUNT_SECONDS)[0]:
                    flying.remove(ready)
                    yield self._result(ready)
        finally:
            if flying:
                self._end(flying)

    def _end(self, tasks: list[Any]) -> None:
        ray, running = self._ray, tasks
        try:
            # Ray 2.61 can abort the driver that cancels a task just as it ends, and failing tasks end together.
            running = ray.wait(tasks, num_returns=len(tasks), timeout=_GRACE_SECONDS)[1]
        finally:
            # Last first, so that none starts in the place of one that ends.
            for task in reversed(running):
                ray.cancel(task)
            ray.wait(tasks, num_returns=len(tasks), timeout=_CANCEL_SECONDS)

    def _result(self, task: Any) -> Any:
        failures = self._ray.exceptions
        try:
            outcome: _Outcome | str = self._ray.get(task)
        except failures.RayTaskError:
            raise
        except failures.RayError as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            remedy = "Give each task more memory with a higher --workers, or see Ray's logs."
            raise ClusterError(f"Ray gave up on a task: {cause}. {remedy}") from error
        if isinstance(outcome, str):
            raise ClusterError(f"{outcome} Install gtpipe {__version__} on every machine of the cluster.")
        for message in outcome.warnings:
            self._warn(message)
        if outcome.error:
            raise outcome.error
        return outcome.result


def pickled(value: object, carried: Iterable[ModuleType] = ()) -> bytes:
    """As bytes, or Ray would unpickle it before the worker's version is known."""
    pickler = import_ray().cloudpickle
    with contextlib.ExitStack() as stack:
        for module in carried:
            if module.__name__ not in pickler.cloudpickle.list_registry_pickle_by_value():
                pickler.register_pickle_by_value(module)
                stack.callback(pickler.unregister_pickle_by_value, module)
        content: bytes = pickler.dumps(value)
    return content


def _entry() -> Callable[..., object]:
    """A nested function travels as its code, so this one runs whichever gtpipe the worker has, or none."""

    def gtpipe_task(version: str, *arguments: Any) -> object:
        import importlib
        import socket

        worker = f"The Ray worker on {socket.gethostname()}"
        try:
            if (own := importlib.import_module("gtpipe").__version__) != version:
                return f"{worker} has gtpipe {own}, and this is {version}."
            tasks = importlib.import_module("gtpipe.pipelines.writing.executors.ray.tasks")
        except (ImportError, AttributeError) as error:
            return f"{worker} cannot import gtpipe: {error}."
        return tasks._perform(worker, *arguments)

    return gtpipe_task


def _perform(worker: str, token: str, shared: Sequence[Any], item: bytes) -> _Outcome:
    with _gathered_warnings() as warned:
        try:
            if token not in _loaded:
                _loaded.clear()
                _loaded[token] = _load(worker, import_ray().get(shared[0]))
            return _Outcome(_loaded[token](pickle.loads(item)), warnings=warned)
        except BucketError as error:
            # Its keys and its network are not the driver's.
            return _Outcome(None, type(error)(f"{worker}: {error}"))
        except (GtpipeError, MemoryError) as error:
            return _Outcome(None, error)


def _load(worker: str, content: bytes) -> Any:
    try:
        return pickle.loads(content)
    except (ImportError, AttributeError) as error:
        raise ClusterError(
            f"{worker} ({sys.executable}) lacks code that the run needs: {error}. Install it on every machine of "
            "the cluster, or send it with the py_modules of a runtime environment."
        ) from None


@contextlib.contextmanager
def _gathered_warnings() -> Iterator[list[str]]:
    messages: list[str] = []
    with warnings.catch_warnings(record=True, action="always", category=GtpipeWarning) as caught:
        yield messages
    messages += [str(each.message) for each in caught if each.category is GtpipeWarning]
