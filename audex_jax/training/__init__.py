"""Fine-tuning, and the training loop that it shares with the bundled model's recipe."""
