"""Users' own tensors: NumPy files, Arrow and Parquet files, and rows from Python."""

from gtpipe.perception.formats.tensors.files import SUFFIXES, holds_tensors, open_tensors
from gtpipe.perception.formats.tensors.spool import spooled

__all__ = ["SUFFIXES", "holds_tensors", "open_tensors", "spooled"]
