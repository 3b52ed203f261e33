"""Readers of other renderers' output: NVIDIA Replicator, BlenderProc, BOP and Kubric."""
