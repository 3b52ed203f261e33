"""Running on a Ray cluster that the user has started. Only `connection` and `tasks` call Ray."""

from gtpipe.pipelines.cluster.site import Cluster

__all__ = ["Cluster"]
