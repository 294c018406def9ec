"""Mosaic GPU kernels for Hopper. A module here serves the operations of its namesake above."""
