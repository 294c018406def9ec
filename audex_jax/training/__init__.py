"""Gradient training with optax, resumable through orbax."""
