"""Outside formats, one module or package each."""
