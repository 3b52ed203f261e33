"""Showing captures to people: in previews, reports and notebooks."""
