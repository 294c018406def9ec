"""What one request, and all of them together, may ask for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    """A server's limits. `GET /v1/models` shows them under these names."""

    body_bytes: int = 2**24
    body_seconds: float = 60  # to send it in
    unread_seconds: float = 300  # after which a client that reads nothing is dropped
    idle_seconds: float = 30  # of a WebSocket
    text_characters: int = 4096
    clip_samples: int = 2**24  # of all channels, once decoded; the family limits its seconds
    clips: int = 16
    messages: int = 256
    batch_items: int = 32
    uploaded_voices: int = 100
    retries: int = 3
    queue: int = 64  # requests that are being read, wait or run
    batch: int = 16  # requests that run at once
