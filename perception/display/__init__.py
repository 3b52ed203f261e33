"""Captures for people to look at."""
