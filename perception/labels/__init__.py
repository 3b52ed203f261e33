"""Labels as values: axes, cameras, objects, detections, classes and skeletons. Each formula is here once, in NumPy."""
