"""What a step is written against: the columns of one capture, before any data is read. Start with `flow.py`."""

from gtpipe.pipelines.trace.expressions import PLANE, Expression, per_channel
from gtpipe.pipelines.trace.flow import Entry, Flow, Size
from gtpipe.pipelines.trace.host import GROUP, NOTHING, Group, Host

__all__ = ["GROUP", "NOTHING", "PLANE", "Entry", "Expression", "Flow", "Group", "Host", "Size", "per_channel"]
