"""From Unity Perception ground truth to training tensors."""
