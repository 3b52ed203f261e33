"""Running graphs on an NVIDIA GPU, with CuPy."""
