# OLD
from gtpipe.pipelines.backends.cpu import serial_runner as serial_job
from gtpipe.pipelines.runtime.runner import Read, bytes_per_capture, stop
from gtpipe.pipelines.runtime.runner import Runner as Job

__all__ = ["Job", "Read", "bytes_per_capture", "serial_job", "stop"]
setattr(Job, "counts", lambda self, rows: self._count_group(rows))
