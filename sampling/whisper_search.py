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
    """The ids of the tokens that the search treats specially."""

    eos: int
    suppress_tokens: tuple[int, ...]
    begin_suppress_tokens: tuple[int, ...]  # which may not start a transcript
    no_speech: int


class Search(NamedTuple):
    """The transcript of each clip."""

    ids: Int[Array, "B positions"]  # the prompt and the transcript, padded with the end token
    log_probability: Float[Array, " B"]  # of the transcript and its end
    no_speech: Float[Array, " B"]  # the probability that the clip holds none


class _SearchLoop(NamedTuple):
    position: Int[Array, ""]
    search: Search
    caches: list[KVCache]
    running: Bool[Array, " B"]


@jax.jit(static_argnums=(0, 1))
def greedy_search(
    decoder: WhisperDecoder,
    rules: SearchRules,
    params: Params,
    encoded: Float[Array, "B S D"],
    prompt: Int[Array, "B P"],
    is_clip: Bool[Array, " B"],
) -> Search:
    """Transcribe the rows of `encoded` that hold a clip. The others are padding."""
    config = decoder.config
    batch, prompt_length = prompt.shape
    cross_caches = call(decoder, params, encoded, method="remember")
    vocabulary = np.arange(decoder.vocab_size)
    is_suppressed = np.isin(vocabulary, rules.suppress_tokens)
    is_suppressed_at_begin = np.isin(vocabulary, rules.begin_suppress_tokens)

    def should_continue(loop: _SearchLoop) -> Bool[Array, ""]:
        return (loop.position + 1 < config.positions) & loop.running.any()

    def advance(loop: _SearchLoop) -> _SearchLoop:
        position, search, caches, running = loop
        pending = search.ids[:, position, None]
        logits, caches = call(
            decoder, params, pending, cross_caches, caches, position, method="step"
        )
        masked = is_suppressed | (is_suppressed_at_begin & (position + 1 == prompt_length))
        allowed = jnp.where(masked, -jnp.inf, logits)
        is_generated = running & (position + 1 >= prompt_length)
        token = jnp.where(is_generated, allowed.argmax(axis=-1), search.ids[:, position + 1])

        token_log_probability = jax.nn.log_softmax(allowed).max(axis=-1)
        log_probability = search.log_probability + is_generated * token_log_probability
        no_speech = jnp.where(
            position == 0, jax.nn.softmax(logits)[:, rules.no_speech], search.no_speech
        )
        search = Search(search.ids.at[:, position + 1].set(token), log_probability, no_speech)
        return _SearchLoop(position + 1, search, caches, running & (token != rules.eos))

    ids = jnp.full((batch, config.positions), rules.eos).at[:, :prompt_length].set(prompt)
    empty = KVCache.empty(config.attention, batch, config.positions, decoder.kv_dtype)
    start = _SearchLoop(
        position=jnp.int32(0),
        search=Search(ids, log_probability=jnp.zeros(batch), no_speech=jnp.zeros(batch)),
        caches=[empty] * config.num_layers,
        running=is_clip,
    )
    return jax.lax.while_loop(should_continue, advance, start).search
