"""What a step is written against: the columns of one capture, before any data is read. Start with `flow.py`."""

from gtpipe.pipelines.trace.entries import Entry, Size
from gtpipe.pipelines.trace.expressions import PLANE, fed, maximum, minimum, per_channel, read_pixels, write_pixels
from gtpipe.pipelines.trace.flow import Flow
from gtpipe.pipelines.trace.host import GROUP, NOTHING, Group, Host
from gtpipe.sentis.graph.numpy_functions import stack
from gtpipe.sentis.graph.tracing import Symbol

__all__ = [
    "GROUP",
    "NOTHING",
    "PLANE",
    "Entry",
    "Flow",
    "Group",
    "Host",
    "Size",
    "Symbol",
    "fed",
    "maximum",
    "minimum",
    "per_channel",
    "read_pixels",
    "stack",
    "write_pixels",
]
