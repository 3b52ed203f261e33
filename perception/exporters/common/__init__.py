"""What the formats for trainers share."""
