"""Scoring a model's predictions against the ground truth, and finding what its misses have in common."""
