"""An OpenAI-compatible speech server. Its routes are public, and its modules are not."""
