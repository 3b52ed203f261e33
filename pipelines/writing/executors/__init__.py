"""Executors: where shards are written and sources are scanned.

To add one, subclass `base.Executor` in a new module and name the class in `EXECUTORS`.
"""

import pkgutil

from gtpipe.pipelines.plan.pipeline import Pipeline
from gtpipe.pipelines.writing.executors.base import Executor
from gtpipe.pipelines.writing.options import ProcessOptions

# The first that accepts a call's options gets the call, so the threads, which accept all, come last.
EXECUTORS = [
    "gtpipe.pipelines.writing.executors.ray.executor:RayExecutor",
    "gtpipe.pipelines.writing.executors.processes:ProcessExecutor",
    "gtpipe.pipelines.writing.executors.threads:ThreadExecutor",
]


def choose_executor(options: ProcessOptions, pipeline: Pipeline) -> Executor:
    """Create the executor for a call."""
    classes: list[type[Executor]] = [pkgutil.resolve_name(name) for name in EXECUTORS]
    return next(each for each in classes if each.accepts(options))(options, pipeline)
