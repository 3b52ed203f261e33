"""Calling one function on many items, as Ray tasks. Ray places them and retries those whose worker dies."""

import itertools
import pickle
import secrets
import sys
import warnings
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import cachetools.func
import cloudpickle

from gtpipe._version import __version__
from gtpipe.errors import ClusterError, GtpipeError, GtpipeWarning
from gtpipe.perception.io.buckets.bucket import BucketError
from gtpipe.pipelines.runtime.pickling import pickled
from gtpipe.pipelines.writing.executors.ray.connection import import_ray

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# One that runs, and one that waits, so that no core idles while the driver takes a record.
_TASKS_PER_SLOT = 2
_RETRIES = 3
_GRACE_SECONDS = 1
_CANCEL_SECONDS = 30
_RECOUNT_SECONDS = 5

_loaded: dict[str, Callable[[Any], Any]] = {}
"""On a worker: the function that it ran last, which keeps its compiled kernels and caches for the next task."""


class _Outcome(NamedTuple):
    """What a task sends back: its result, or the error that stopped it, and the warnings that it issued."""

    result: Any
    error: BaseException | None = None
    warnings: Sequence[str] = ()


def run_tasks(
    function: Callable[[_Item], _Result],
    items: Iterable[tuple[_Item, Mapping[str, Any]]],
    slots: Callable[[], int],
    warn: Callable[[str], None],
    *,
    in_order: bool = True,
    reuses_workers: bool = True,
) -> Generator[_Result, None, None]:
    """Yield `function(item)` for each (item, Ray options). Closing the generator ends the tasks that are left.

    `slots` counts the tasks that can run at once, and is asked again as the cluster grows or shrinks. `warn` gets the
    tasks' warnings.
    """
    ray, token = import_ray(), secrets.token_hex(8)
    remote = ray.remote(max_retries=_RETRIES, max_calls=0 if reuses_workers else 1)(_entry())
    # Tasks get bytes, since Ray would unpickle an object before the worker's version of gtpipe is checked.
    shared = [ray.put(pickled(function))]  # in a list, or Ray would fetch it for every task
    submitted = (
        remote.options(**options).remote(__version__, token, shared, cloudpickle.dumps(item)) for item, options in items
    )
    in_flight: list[Any] = []
    most_in_flight = cachetools.func.ttl_cache(ttl=_RECOUNT_SECONDS)(lambda: _TASKS_PER_SLOT * slots())
    try:
        while True:
            in_flight.extend(itertools.islice(submitted, max(most_in_flight() - len(in_flight), 0)))
            if not in_flight:
                return
            for ready in ray.wait(in_flight[:1] if in_order else in_flight, timeout=_RECOUNT_SECONDS)[0]:
                in_flight.remove(ready)
                yield _result(ray, ready, warn)
    finally:
        if in_flight:
            _end(ray, in_flight)


def _end(ray: Any, tasks: list[Any]) -> None:
    """Give tasks a moment to finish, cancel the rest, and wait until all have ended."""
    running = tasks
    try:
        # Ray 2.61 can abort the driver that cancels a task just as it ends, and failing tasks end together.
        running = ray.wait(tasks, num_returns=len(tasks), timeout=_GRACE_SECONDS)[1]
    finally:
        # Last first, so that none starts in the place of one that ends.
        for task in reversed(running):
            ray.cancel(task)
        ray.wait(tasks, num_returns=len(tasks), timeout=_CANCEL_SECONDS)


def _result(ray: Any, task: Any, warn: Callable[[str], None]) -> Any:
    """Return a finished task's result, after passing on its warnings, or raise its error."""
    try:
        outcome: _Outcome | str = ray.get(task)
    except ray.exceptions.RayTaskError:
        raise
    except ray.exceptions.RayError as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        remedy = "Give each task more memory with a higher `workers=`, or see Ray's logs."
        raise ClusterError(f"Ray gave up on a task: {cause}. {remedy}") from error
    if isinstance(outcome, str):
        raise ClusterError(f"{outcome} Install gtpipe {__version__} on every machine of the cluster.")
    for message in outcome.warnings:
        warn(message)
    if outcome.error:
        raise outcome.error
    return outcome.result


def _entry() -> Callable[..., object]:
    """Return the function that Ray calls. Being nested, it is sent as code, and so runs even without gtpipe."""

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
    """Run one task on a worker. `shared` refers to the pickled function, and `token` names it."""
    with warnings.catch_warnings(record=True, action="always", category=GtpipeWarning) as caught:
        try:
            if token not in _loaded:
                _loaded.clear()
                _loaded[token] = _load(worker, import_ray().get(shared[0]))
            result = _loaded[token](pickle.loads(item))
        except BucketError as error:
            # Its credentials and its network are not the driver's.
            return _Outcome(None, type(error)(f"{worker}: {error}"))
        except (GtpipeError, MemoryError) as error:
            return _Outcome(None, error)
    return _Outcome(result, warnings=[str(each.message) for each in caught if each.category is GtpipeWarning])


def _load(worker: str, content: bytes) -> Any:
    try:
        return pickle.loads(content)
    except (ImportError, AttributeError) as error:
        raise ClusterError(
            f"{worker} ({sys.executable}) lacks code that the pipeline needs: {error}. Install it on every machine of "
            "the cluster, or send it with the py_modules of a runtime environment."
        ) from None
