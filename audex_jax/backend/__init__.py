"""Which device and which kernels a model runs on, and the checks behind that choice."""
