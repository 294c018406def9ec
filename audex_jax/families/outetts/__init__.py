"""OuteTTS 1.0: a plain language model that writes each word, then its two codebooks' codes."""

from audex_jax.families.outetts.family import OuteTTS

__all__ = ["OuteTTS"]
