"""Boson's Higgs Audio v3: eight codebooks a step, and cloning from a clip's codes."""

from audex_jax.families.higgs.family import Higgs

__all__ = ["Higgs"]
