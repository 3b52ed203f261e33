"""Users' own tensors: NumPy files, Arrow and Parquet files, and rows from Python."""

from gtpipe.perception.readers.tensors.files import SUFFIXES, holds_tensors, open_tensors
from gtpipe.perception.readers.tensors.spool import spooled

__all__ = ["SUFFIXES", "holds_tensors", "open_tensors", "spooled"]
