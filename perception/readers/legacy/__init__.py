"""The format that Perception wrote before SOLO."""
