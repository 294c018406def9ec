"""Flax modules and their state. Nothing here opens a file or knows a family's name."""
