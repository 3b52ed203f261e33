"""Users' own tensors: NumPy files, Arrow and Parquet files, and rows from Python."""
