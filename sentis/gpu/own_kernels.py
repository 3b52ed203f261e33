"""The ops that have a hand-written GPU kernel."""

from collections.abc import Callable, Mapping, Sequence

from gtpipe.sentis.gpu import statistics

OWN_KERNELS: Mapping[str, Callable[..., None]] = {"id_stats": statistics.id_stats}

CUDA_SOURCES: Sequence[str] = [*statistics.SOURCES]
"""Every hand-written source, so that each can be compiled where there is no GPU."""
