"""Running graphs on the CPU, with numba."""
