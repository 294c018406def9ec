"""From known speech to batches, and from those to log-probabilities."""
