"""Running on a Ray cluster that the user has started. Only `connection` and `tasks` call Ray."""

from gtpipe.pipelines.writing.executors.ray.executor import RayExecutor

__all__ = ["RayExecutor"]
