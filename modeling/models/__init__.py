"""Whole models: the backbone with each family's embeddings and heads, Whisper and HuBERT."""
