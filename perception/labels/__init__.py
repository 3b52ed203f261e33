"""Cameras, objects, classes and skeletons. Each formula is here once, in NumPy."""
