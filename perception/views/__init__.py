"""Sources made from other sources: merges, splits and selections of rows."""
