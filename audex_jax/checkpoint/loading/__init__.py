"""Turning a checkpoint's tensors into parameters on their devices."""
