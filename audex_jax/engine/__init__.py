"""The host side of generation: options, batching, kept prefixes, streaming and timing."""
