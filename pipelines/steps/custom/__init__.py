"""Custom steps: any op as `ops.<name>`, and users' functions. What their results mean is inferred from the graph."""
