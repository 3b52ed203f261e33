# OLD
from gtpipe._arguments import checked_integer as whole_number
from gtpipe.pipelines.runtime.threads import SerialMap, worker_count
from gtpipe.pipelines.runtime.threads import ThreadPool as Workers

__all__ = ["SerialMap", "Workers", "whole_number", "worker_count"]
