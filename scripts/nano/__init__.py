"""The recipe of `audex-nano`. `scripts/train_nano.py` runs it."""
