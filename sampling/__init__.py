"""Pure functions from a model's outputs to its next row, and the jitted decode step."""
