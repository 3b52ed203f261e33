"""Tracing a function over `Ops` into a graph, and fusing the graph into kernels."""
