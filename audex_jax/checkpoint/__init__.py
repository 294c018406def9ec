"""Finding published checkpoints, and reading them as they are."""
