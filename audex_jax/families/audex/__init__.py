"""NVIDIA's Audex: one language model that speaks, makes sounds and listens."""

from audex_jax.families.audex.family import Audex

__all__ = ["Audex"]
