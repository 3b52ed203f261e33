"""Reading a pipeline, checking it against a schema, and turning it into a graph."""
