# OLD
from gtpipe.pipelines.backends.cpu import CPUBackend
from gtpipe.pipelines.runtime.backend import Backend, Pace, Unread

__all__ = ["Backend", "CPUBackend", "Pace", "Unread"]
setattr(Backend, "lane", lambda self: self.stream())
setattr(Backend, "for_sink", lambda self, *given: self.to_host(*given))
setattr(Backend, "download", lambda self, array: self.device.download(array))
