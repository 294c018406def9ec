"""What layers compute. Each operation has one plain definition, and may have kernels."""
