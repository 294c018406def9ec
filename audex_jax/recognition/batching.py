"""How many clips Whisper transcribes at once."""

from typing import NamedTuple

import jax.numpy as jnp

from audex_jax.common.sizes import widest_batch
from modeling.models.whisper import WhisperDecoder, WhisperEncoder

CPU_BATCH = 8
MAX_BATCH = 64
MEMORY_SHARE = 1 / 12  # of what is spare, since a speech model's batch runs beside it
SEARCHED_FOR_EACH_ENCODED = 8  # the encoder's attention takes far more memory than the search


class Widths(NamedTuple):
    """The clips in one call of each program."""

    encoder: int
    search: int


CPU_WIDTHS = Widths(encoder=1, search=CPU_BATCH)


def widths_for(encoder: WhisperEncoder, decoder: WhisperDecoder, spare_bytes: float) -> Widths:
    """Return the widest calls that fit an accelerator's memory."""
    search = widest_batch(MAX_BATCH, _clip_bytes(encoder, decoder), MEMORY_SHARE * spare_bytes)
    return Widths(encoder=max(search // SEARCHED_FOR_EACH_ENCODED, 1), search=search)


def _clip_bytes(encoder: WhisperEncoder, decoder: WhisperDecoder) -> int:
    """Return what the search holds for a clip: the encoder's output, and the KV caches."""
    config = decoder.config
    audio_positions = encoder.config.stack.positions
    cached = 2 * config.num_layers * (audio_positions + config.positions) * config.hidden_size
    encoded = audio_positions * config.hidden_size
    return cached * jnp.dtype(decoder.kv_dtype).itemsize + encoded * jnp.float32.dtype.itemsize
