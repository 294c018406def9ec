"""Greedy decoding for Whisper, as one jitted loop over a batch of clips."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from modeling.models.whisper import Decoder
from modeling.ops.attention import KVCache
from modeling.weights import Params, call


@dataclass(frozen=True)
class SearchRules:
    eos: int
    never: tuple[int, ...]
    never_first: tuple[int, ...]


@jax.jit(static_argnums=(0, 1))
def greedy_search(
    decoder: Decoder,
    rules: SearchRules,
    params: Params,
    encoded: Float[Array, "B S D"],
    prompt: Int[Array, "B P"],
    wanted: Bool[Array, " B"],
) -> Int[Array, "B positions"]:
    """The prompt and the transcript of each wanted clip, padded with `rules.eos`."""
    Loop = tuple[Int[Array, ""], Int[Array, "B positions"], list[KVCache], Bool[Array, " B"]]
    config = decoder.config
    batch, prompt_length = prompt.shape
    heard = call(decoder, params, encoded, method="remember")
    never, never_first = (
        np.isin(np.arange(decoder.vocab_size), ids) for ids in (rules.never, rules.never_first)
    )

    def goes_on(loop: Loop) -> Bool[Array, ""]:
        return (loop[0] + 1 < config.positions) & loop[3].any()

    def advance(loop: Loop) -> Loop:
        at, ids, caches, running = loop
        logits, caches = call(decoder, params, ids[:, at, None], heard, caches, at, method="step")
        barred = never | (never_first & (at + 1 == prompt_length))
        best = jnp.where(barred, -jnp.inf, logits).argmax(axis=-1)
        token = jnp.where(running & (at + 1 >= prompt_length), best, ids[:, at + 1])
        return at + 1, ids.at[:, at + 1].set(token), caches, running & (token != rules.eos)

    ids = jnp.full((batch, config.positions), rules.eos).at[:, :prompt_length].set(prompt)
    empty = KVCache.empty(config.attention, batch, config.positions, jnp.float32)
    start = (jnp.int32(0), ids, [empty] * config.num_layers, wanted)
    return jax.lax.while_loop(goes_on, advance, start)[1]
