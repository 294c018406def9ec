"""Fine-tuning, post-training, and the loop that they share with the bundled model's recipe."""
