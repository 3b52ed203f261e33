"""OLD."""

from gtpipe.perception.views.side_files import member_name, naming_files, unpacked

__all__ = ["member_name", "naming_files", "unpacked"]
