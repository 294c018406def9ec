"""Networks that turn frames into sound."""
