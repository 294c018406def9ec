"""What one request, and all of them together, may ask for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 2**24
    body_seconds: float = 60  # to send it in
    text_characters: int = 4096
    clip_samples: int = 2**24  # of all channels, once decoded; the family limits its seconds
    retries: int = 3
    queue: int = 64  # requests that are being read, wait or run
    batch: int = 16
