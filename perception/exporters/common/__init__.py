"""What the formats share. Start with `exporter`, the interface, and `trainer_format`, the base of most formats."""
