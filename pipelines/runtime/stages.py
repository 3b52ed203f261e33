# OLD
import sys

from gtpipe.pipelines.runtime import compiled_graph

sys.modules[__name__] = compiled_graph
