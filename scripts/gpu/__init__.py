"""Compiling for an H100 with no card, and checking on one."""
