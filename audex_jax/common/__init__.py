"""Errors, files, caches, buckets, timing and figures, which every other package may use."""
