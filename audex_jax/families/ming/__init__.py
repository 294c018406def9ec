"""Ming-omni-tts: patches of continuous latents, sampled by flow matching."""

from audex_jax.families.ming.family import Ming

__all__ = ["Ming"]
