"""`python -m audex_jax` is the `audex-jax` command."""

from audex_jax.cli import main

main()
