"""Greedy decoding for Whisper, as one jitted loop over a batch of clips."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from modeling.models.whisper import WhisperDecoder
from modeling.ops.attention import KVCache
from modeling.weights import Params, call


@dataclass(frozen=True)
class SearchRules:
    eos: int
    never: tuple[int, ...]
    never_first: tuple[int, ...]
    no_speech: int


class Search(NamedTuple):
    ids: Int[Array, "B positions"]  # the prompt and the transcript, padded with the end token
    log_probability: Float[Array, " B"]  # of the transcript and its end
    no_speech: Float[Array, " B"]  # the probability that the clip holds none


Loop = tuple[Int[Array, ""], Search, list[KVCache], Bool[Array, " B"]]


@jax.jit(static_argnums=(0, 1))
def greedy_search(
    decoder: WhisperDecoder,
    rules: SearchRules,
    params: Params,
    encoded: Float[Array, "B S D"],
    prompt: Int[Array, "B P"],
    wanted: Bool[Array, " B"],
) -> Search:
    config = decoder.config
    batch, prompt_length = prompt.shape
    heard = call(decoder, params, encoded, method="remember")
    never, never_first = (
        np.isin(np.arange(decoder.vocab_size), ids) for ids in (rules.never, rules.never_first)
    )

    def goes_on(loop: Loop) -> Bool[Array, ""]:
        return (loop[0] + 1 < config.positions) & loop[3].any()

    def advance(loop: Loop) -> Loop:
        at, (ids, total, no_speech), caches, running = loop
        logits, caches = call(decoder, params, ids[:, at, None], heard, caches, at, method="step")
        barred = never | (never_first & (at + 1 == prompt_length))
        allowed, is_new = jnp.where(barred, -jnp.inf, logits), running & (at + 1 >= prompt_length)
        token = jnp.where(is_new, allowed.argmax(axis=-1), ids[:, at + 1])
        total += is_new * jax.nn.log_softmax(allowed).max(axis=-1)
        no_speech = jnp.where(at == 0, jax.nn.softmax(logits)[:, rules.no_speech], no_speech)
        search = Search(ids.at[:, at + 1].set(token), total, no_speech)
        return at + 1, search, caches, running & (token != rules.eos)

    ids = jnp.full((batch, config.positions), rules.eos).at[:, :prompt_length].set(prompt)
    empty = KVCache.empty(config.attention, batch, config.positions, decoder.kv_dtype)
    start = (jnp.int32(0), Search(ids, *jnp.zeros((2, batch))), [empty] * config.num_layers, wanted)
    return jax.lax.while_loop(goes_on, advance, start)[1]
