"""What users call. `audex_jax` exports all of it."""
