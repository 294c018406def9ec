"""The times of tokens, from where Whisper's decoder looks while it reads them."""

from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.lib.stride_tricks import sliding_window_view

from modeling.models.whisper import WhisperDecoder
from modeling.weights import Params

MEDIAN_FILTER_WIDTH = 7


@jax.jit(static_argnums=(0, 1))
def cross_attention(
    decoder: WhisperDecoder,
    heads: tuple[tuple[int, ...], ...],
    params: Params,
    ids: Int[Array, " T"],
    encoded: Float[Array, "1 S D"],
) -> Float[Array, "heads T S"]:
    """Return the weights of these (layer, head) pairs, or else of the decoder's upper half."""
    config = decoder.config
    if not heads:
        upper_layers = range(config.num_layers // 2, config.num_layers)
        heads = tuple(product(upper_layers, range(config.heads)))
    _, recorded = decoder.apply({"params": params}, ids[None], encoded, mutable="intermediates")
    weights = []
    for layer, head in heads:
        of_layer = recorded["intermediates"][f"layer_{layer}"]["cross"]["attention"][0]
        weights.append(of_layer[0, head])
    return jnp.stack(weights)


def token_starts(attention: Float[np.ndarray, "heads T S"]) -> Int[np.ndarray, " T"]:
    """Return each token's first position on the monotonic path that gathers the most attention."""
    # cumulative[t, s] is what token t gathers before position s.
    cumulative = np.pad(np.cumsum(_alignment_scores(attention), axis=1), ((0, 0), (1, 0)))

    # start_scores[t][s] ranks starting token t at s, given the best places for those before it.
    start_scores = [np.zeros(1)]
    best_until = cumulative[0]
    for row in cumulative[1:]:
        start_scores.append(best_until - row)
        best_until = np.maximum.accumulate(start_scores[-1]) + row

    starts = []
    start = cumulative.shape[1] - 1
    for scores in reversed(start_scores):
        start = int(np.argmax(scores[: start + 1]))
        starts.append(start)
    return np.array(starts[::-1])


def _alignment_scores(attention: Float[np.ndarray, "heads T S"]) -> Float[np.ndarray, "T S"]:
    """Standardise the weights over tokens, smooth them over time, and average the heads."""
    attention = attention / attention.sum(axis=-1, keepdims=True).clip(1e-20)
    centred = attention - attention.mean(axis=1, keepdims=True)
    standardised = centred / (attention.std(axis=1, keepdims=True) + 1e-12)
    margin = MEDIAN_FILTER_WIDTH // 2
    padded = np.pad(standardised, ((0, 0), (0, 0), (margin, margin)), mode="edge")
    smoothed = np.median(sliding_window_view(padded, MEDIAN_FILTER_WIDTH, axis=-1), axis=-1)
    return smoothed.mean(axis=0)
