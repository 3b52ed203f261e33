"""Evaluating a plan on rows."""
