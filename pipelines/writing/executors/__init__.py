"""Where shards are written: on this machine's threads, or on a Ray cluster."""
