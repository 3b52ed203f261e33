"""The devices that a plan runs on: the CPU, and NVIDIA GPUs."""
