"""`convert`, `process` and `write`: a source, through a plan, into a dataset or an export."""
