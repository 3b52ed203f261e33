"""SOLO, the format that Unity Perception writes."""
