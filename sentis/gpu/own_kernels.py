"""The ops that have a hand-written GPU kernel."""

from collections.abc import Callable, Mapping

from gtpipe.sentis.gpu import lines, products, selection
from gtpipe.sentis.gpu.statistics import id_stats

OWN_KERNELS: Mapping[str, Callable[..., None]] = {
    **lines.KERNELS,
    **products.KERNELS,
    **selection.KERNELS,
    "id_stats": id_stats,
}
