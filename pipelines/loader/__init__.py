"""Batches and targets for a training loop."""
