"""Fish Drama 3: a token for each frame, and a depth transformer for its other nine codes."""

from audex_jax.families.drama.family import Drama

__all__ = ["Drama"]
