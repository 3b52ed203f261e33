"""Looking at a source: `info`, `preview`, `report` and `validate`."""
