"""Teacher forcing: how surprised a model is by each row of known speech, in one parallel pass."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, UInt32

from modeling.backbone import Backbone
from modeling.ops.dispatch import current_backend
from modeling.ops.mixed_precision import summed_in_float32
from modeling.weights import Params, call
from sampling.step import Head, Rows

# A GPU needs some hundreds of positions at a time, or reading the head takes longer than using it.
LOGITS_AT_A_TIME = {"cpu": 2**24, "gpu": 2**27}


class Policy(NamedTuple):
    """How logits became the distribution that was sampled, apart from penalties and filters."""

    temperature: Float[Array, " B"]
    cfg_scale: Float[Array, "B T-1"] | None = None


class Batch(struct.PyTreeNode):
    """Prompts, each followed by the rows of its speech and then by padding."""

    rows: Rows
    loss_mask: Bool[Array, "B T"]
    ends: Bool[Array, " B"]  # the speech is complete, rather than cut off
    is_null: Bool[Array, " B"]  # for a head that is guided by a condition of its own
    seed: UInt32[Array, "B 2"]
    sampled_under: Policy | None = None
    # The same speech after the unconditional prompt, which is longer by `lag` rows.
    unconditional: Rows | None = None
    lag: Int[Array, " B"] | None = None
    temperature: Float[Array, " B"] | None = None  # for a head to divide its logits by

    def tempered(self, logits: Float[Array, "B ..."]) -> Float[Array, "B ..."]:
        """Return `logits` divided by each slot's temperature, if there is one."""
        if self.temperature is None:
            return logits
        return logits / self.temperature.reshape(-1, *(1,) * (logits.ndim - 1))


class NLL(NamedTuple):
    """The negative log-likelihood of each row but the first."""

    score: Float[Array, "B T-1"]  # a negative log-probability, or a flow-matching loss
    extra: Float[Array, "B T-1"] | float = 0.0  # what training adds to it


class ScoredHead(Head, Protocol):
    """A head that can also score known rows."""

    def nll(self, params: Params, hidden: Float[Array, "B T-1 D"], batch: Batch) -> NLL: ...


def nll(
    head: ScoredHead,
    params: Params,
    batch: Batch,
    remat: bool = False,
    policy: Policy | None = None,
) -> NLL:
    """Return the NLL of each row of speech under `policy`, and zero for all the other rows."""

    def hidden_of(rows: Rows, n_valid: Int[Array, " B"]) -> Float[Array, "B T-1 D"]:
        x = head.embed(params, jax.tree.map(lambda leaf: leaf[:, None, :-1], rows))[:, 0]
        backbone = Backbone(head.backbone, remat=remat)
        return call(backbone, params["backbone"], x, None, n_valid)[0]

    is_speech = batch.loss_mask[:, 1:]
    length = is_speech.shape[1]
    # Padding must read no expert, since it would all crowd the same few.
    n_valid = jnp.max(is_speech * jnp.arange(1, length + 1), axis=1)
    hidden = hidden_of(batch.rows, n_valid)
    if policy:  # greedy choice has no distribution, so it is scored as it would be at 1
        batch = batch.replace(temperature=jnp.where(policy.temperature > 0, policy.temperature, 1))
    if policy and policy.cfg_scale is not None and batch.lag is not None:
        positions = jnp.clip(jnp.arange(length) + batch.lag[:, None], 0, length - 1)
        unconditional = hidden_of(batch.unconditional, jnp.clip(n_valid + batch.lag, 0, length))
        unconditional = jnp.take_along_axis(unconditional, positions[..., None], axis=1)
        # The head is linear, so guiding its input is guiding its logits.
        hidden += (policy.cfg_scale[..., None] - 1) * (hidden - unconditional)
    score, extra = head.nll(params, hidden, batch)
    return NLL(jnp.where(is_speech, score, 0), jnp.where(is_speech, extra, 0))


@jax.custom_jvp
def log_probability(
    logits: Float[Array, "*rows V"], targets: Int[Array, "*rows"]
) -> Float[Array, "*rows"]:
    """Return the log-softmax of `logits` at `targets`."""
    target_logits = jnp.take_along_axis(logits, targets[..., None], axis=-1, mode="clip")[..., 0]
    return target_logits - jax.nn.logsumexp(logits, axis=-1)


@log_probability.defjvp
def _differentiate_log_probability(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """The same derivative as JAX's, whose gradient is one pass over the logits with no scatter."""
    logits, targets = primals
    logits_tangent, _ = tangents
    size = logits.shape[-1]
    from_start = jnp.where(targets < 0, targets + size, targets)  # as `take_along_axis` reads them
    is_target = jnp.arange(size) == jnp.clip(from_start, 0, size - 1)[..., None]
    slopes = is_target - jax.nn.softmax(logits, axis=-1)
    return log_probability(logits, targets), jnp.sum(slopes * logits_tangent, axis=-1)


def in_spans(
    score: Callable[[Params, Float[Array, "B S D"], Int[Array, "B S"]], Float[Array, "B S"]],
    params: Params,
    hidden: Float[Array, "B T D"],
    targets: Int[Array, "B T"],
    vocab_size: int,
) -> Float[Array, "B T"]:
    """Apply `score` to a few positions at a time, since all of a clip's logits take gigabytes.

    `params` are the weights that `score` reads, and no others.
    """
    batch, length = targets.shape
    most_logits = LOGITS_AT_A_TIME["cpu" if current_backend().platform == "cpu" else "gpu"]
    spans = min(math.ceil(batch * length * vocab_size / most_logits), length)
    if spans == 1:
        return score(params, hidden, targets)

    def split(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -length % spans)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(batch, spans, -1, *x.shape[2:]).swapaxes(0, 1)

    @jax.jit  # so that an eager call makes no float32 copy of the head either
    def score_spans(params: Params, all_spans: tuple[Array, Array]) -> Float[Array, "spans B S"]:
        readers = jax.tree.map(summed_in_float32, params)

        @partial(jax.checkpoint, prevent_cse=False)  # or a gradient would keep every span's logits
        def score_span(span: tuple[Array, Array]) -> Float[Array, "B S"]:
            return score(jax.tree.map(lambda read: read(), readers), *span)

        return jax.lax.map(score_span, all_spans)

    scores = score_spans(params, (split(hidden), split(targets)))
    return scores.swapaxes(0, 1).reshape(batch, -1)[:, :length]
