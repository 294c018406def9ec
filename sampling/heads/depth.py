"""Sampling a frame's first code from the backbone, and its other codes from a depth transformer."""

from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from modeling.backbone import BackboneState
from modeling.config import BackboneConfig
from modeling.models.depth_lm import DepthState, DepthTransformerLM
from modeling.ops.top_k import Filters, sample_top_k
from modeling.parallel import by_slot
from modeling.weights import Params, call
from sampling import filters
from sampling.sampler import History, empty_history, sample_tokens, update_history
from sampling.scoring import NLL, Batch, log_probability
from sampling.settings import SamplerSpec, Settings, Stop
from sampling.step import Sample

END = 0  # among the candidates for the main token; the first codebook's values follow it
RESAMPLING = Filters(temperature=1.0, top_k=30, top_p=0.95, min_p=0.0, before_top_k=True)


class DepthRows(NamedTuple):
    """Rows of a token and a frame's codes, each paired with the row after it."""

    current: Int[Array | np.ndarray, "*rows 1+K"]
    # The depth transformer takes a prompt one row ahead. A sampled row does not use this.
    following: Int[Array | np.ndarray, "*rows 1+K"]


class DepthCarry(NamedTuple):
    """Each slot's recent main tokens, and the depth transformer's KV caches."""

    history: History
    layers: DepthState


def resample_repeats(
    logits: filters.Logits,
    history: filters.History,
    token: Int[Array, ""],
    uniform: Float[Array, ""],
    settings: Settings,
    step: Int[Array, ""],
) -> Int[Array, ""]:
    """Sample again if `token` repeats, by Fish's rule.

    The prompt counts, and the second sample is random even after a greedy one.
    """
    recent = filters.window_mask(history, settings.repetition_aware_window)
    second = sample_top_k(logits, uniform, RESAMPLING, count=32, keeps_crossing=True)
    repeats = filters.is_repeated(token, history, recent, settings)
    return jnp.where(repeats, second, token)


def sample_code(
    logits: filters.Logits, uniform: Float[Array, ""], settings: Settings
) -> Int[Array, ""]:
    """Sample the code of a codebook after the first.

    Top-p is measured before top-k. The code that crosses it is dropped, unless it is the best.
    """
    code_filters = Filters(
        temperature=settings.temperature,
        top_k=settings.codebook_top_k,
        top_p=settings.top_p,
        min_p=settings.min_p,
        before_top_k=True,
    )
    return sample_top_k(logits, uniform, code_filters, count=len(logits), keeps_crossing=False)


@dataclass(frozen=True)
class DepthHead:
    """The head of a model with a depth transformer. A row is a token and a frame's codes."""

    model: DepthTransformerLM
    eos: int
    codebook_size: int  # of the later codebooks, whose heads' excess is never sampled

    @property
    def backbone(self) -> BackboneConfig:
        return self.model.config.backbone

    @property
    def logits_shape(self) -> tuple[int, ...]:
        return (1 + self.model.depth.values,)

    def init_carry(self, slots: int, capacity: int, spec: SamplerSpec) -> DepthCarry:
        depth = self.model.depth
        layers = (BackboneState.empty(depth.layer, slots, capacity) for _ in range(depth.layers))
        return DepthCarry(empty_history(slots, 1, spec), tuple(layers))

    def embed(self, params: Params, rows: DepthRows) -> Float[Array, "B branches T D"]:
        return call(self.model, params, rows.current, method="embed")

    def prefill(
        self,
        params: Params,
        carry: DepthCarry,
        hidden: Float[Array, "B branches T D"],
        rows: DepthRows,
        n_valid: Int[Array, " B"],
    ) -> DepthCarry:
        current, following = rows.current[:, 0], rows.following[:, 0]
        run_depth = partial(call, self.model, params, method="run_depth")
        _, layers = run_depth(hidden[:, 0], current, following, carry.layers, n_valid)
        history = update_history(carry.history, self._as_candidates(current), n_valid)
        return DepthCarry(history, layers)

    def sample(
        self,
        params: Params,
        carry: DepthCarry,
        hidden: Float[Array, "B branches D"],
        row: DepthRows,
        settings: Settings,
        keys: PRNGKeyArray,
        step: Int[Array, " B"],
        spec: SamplerSpec,
    ) -> Sample:
        depth = self.model.depth
        history = update_history(
            carry.history, self._as_candidates(row.current), jnp.ones_like(step)
        )
        main_keys, code_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
        logits = call(self.model, params, hidden, method="logits")[:, :, None]
        masked = (step < settings.min_steps)[:, None, None] & (jnp.arange(logits.shape[-1]) == END)
        main, is_finite = sample_tokens(
            logits, history, masked, settings, main_keys, step, spec, resample_repeats
        )

        first_code = jnp.maximum(main - 1, 0)
        token = jnp.where(main == END, self.eos, depth.first_audio_token + first_code)
        following = jnp.zeros_like(row.current).at[..., 0].set(token).at[..., 1].set(first_code)
        uniforms = jax.vmap(lambda key: jax.random.uniform(key, (depth.codebooks,)))(code_keys)
        code_logits = []

        def choose(codebook: int, logits: Float[Array, "B 1 V"]) -> Int[Array, "B 1"]:
            code_logits.append(logits)
            allowed = logits[:, 0, : self.codebook_size]
            return by_slot(jax.vmap(sample_code), allowed, uniforms[:, codebook], settings)[:, None]

        run_depth = partial(call, self.model, params, method="run_depth")
        following, layers = run_depth(hidden, row.current, following, carry.layers, None, choose)
        later_logits = jnp.stack(code_logits, axis=2)

        total = reduce(jnp.add, code_logits)  # which fuses, where summing `later_logits` would not
        reasons = [~is_finite | ~jnp.isfinite(total.sum(axis=(1, 2))), main[:, 0] == END]
        sampled = DepthRows(following[:, 0], jnp.zeros_like(following[:, 0]))
        stop = jnp.select(reasons, [Stop.NOT_FINITE, Stop.EOS])
        row_log_probability = self._row_log_probability(logits[:, 0], later_logits, following)
        return Sample(DepthCarry(history, layers), sampled, stop, row_log_probability[:, 0])

    def nll(self, params: Params, hidden: Float[Array, "B T-1 D"], batch: Batch) -> NLL:
        rows = batch.rows.current
        main_logits, later_logits = call(self.model, params, hidden, rows, method="forced")
        if batch.temperature is not None:  # a policy is scored, which never samples the excess
            later_logits = later_logits[..., : self.codebook_size]
        main_logits = batch.tempered(main_logits)
        later_logits = batch.tempered(later_logits)
        return NLL(-self._row_log_probability(main_logits, later_logits, rows[:, 1:]))

    def _row_log_probability(
        self,
        main_logits: Float[Array, "B T 1+V"],
        later_logits: Float[Array, "B T K-1 V"],
        rows: Int[Array, "B T 1+K"],
    ) -> Float[Array, "B T"]:
        """Return the log-probability of each row. The codes beside an end token mean nothing."""
        is_audio = self.model.is_audio(rows)
        by_codebook = log_probability(later_logits, rows[..., 2:])
        later_total = by_codebook.sum(axis=-1, where=is_audio[..., None])
        main = jnp.where(is_audio, 1 + rows[..., 1], END)
        return log_probability(main_logits, main) + later_total

    def _as_candidates(self, rows: Int[Array | np.ndarray, "B T 1+K"]) -> Int[Array, "B T 1"]:
        """Return each row's index among the main token's candidates, or -1 for a row of text."""
        is_audio = self.model.is_audio(jnp.asarray(rows))
        return jnp.where(is_audio, 1 + rows[..., 1], -1)[..., None]
