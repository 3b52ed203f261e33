"""Users' own tensors: NumPy files, Arrow and Parquet files, and rows from Python."""

from gtpipe.perception.readers.tensors.spool import spooled as spooled  # OLD
