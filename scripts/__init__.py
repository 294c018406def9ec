"""Development commands, run from a checkout as `python -m scripts.NAME`."""
