"""The times of tokens, from where Whisper's decoder looks while it reads them."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from modeling.models.whisper import WhisperDecoder
from modeling.weights import Params

SMOOTHING = 7


@jax.jit(static_argnums=(0, 1))
def cross_attention(
    decoder: WhisperDecoder,
    heads: tuple[tuple[int, ...], ...],
    params: Params,
    ids: Int[Array, " T"],
    encoded: Float[Array, "1 S D"],
) -> Float[Array, "heads T S"]:
    """The weights of the (layer, head) pairs given, or else of the decoder's upper half."""
    config = decoder.config
    upper_half = [
        (n, h)
        for n in range(config.num_layers // 2, config.num_layers)
        for h in range(config.heads)
    ]
    _, recorded = decoder.apply({"params": params}, ids[None], encoded, mutable="intermediates")
    layers = recorded["intermediates"]
    return jnp.stack(
        [layers[f"layer_{n}"]["cross"]["attention"][0][0, h] for n, h in heads or upper_half]
    )


def token_starts(attention: Float[np.ndarray, "heads T S"]) -> Int[np.ndarray, " T"]:
    """Each token's first position on the monotonic path that gathers the most attention."""
    attention = attention / attention.sum(axis=-1, keepdims=True).clip(1e-20)
    standard = (attention - attention.mean(axis=1, keepdims=True)) / (
        attention.std(axis=1, keepdims=True) + 1e-12
    )
    edged = np.pad(standard, ((0, 0), (0, 0), (SMOOTHING // 2,) * 2), mode="edge")
    smooth = np.median(np.lib.stride_tricks.sliding_window_view(edged, SMOOTHING, axis=-1), axis=-1)
    gathered = np.pad(np.cumsum(smooth.mean(axis=0), axis=1), ((0, 0), (1, 0)))

    # merit[t][s] ranks starting token t at s, given the best places for the tokens before it.
    best, merit = gathered[0], [np.zeros(1)]
    for row in gathered[1:]:
        merit.append(best - row)
        best = np.maximum.accumulate(merit[-1]) + row
    starts = [gathered.shape[1] - 1]
    for options in reversed(merit):
        starts.append(int(np.argmax(options[: starts[-1] + 1])))
    return np.array(starts[:0:-1])
