"""What the readers share: searching for sources, opening them, and making a source of records."""
