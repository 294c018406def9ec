"""Sampling all codebooks at once, with codebook `c` running `c` steps behind the first."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from modeling.config import BackboneConfig
from modeling.models.codebook_lm import NO_CODE, CodebookLM
from modeling.weights import Params, call
from sampling.sampler import History, empty_history, sample_tokens, update_history
from sampling.scoring import NLL, Batch, log_probability
from sampling.settings import SamplerSpec, Settings, Stop
from sampling.step import Sample


class DelayCarry(NamedTuple):
    """Each slot's recent codes, and when its speech ended."""

    history: History
    ended_at: Int[Array, " B"]  # the step at which the first codebook ended, or 0


@dataclass(frozen=True)
class DelayHead:
    """The head of a model with a delay pattern. A row is a value for each codebook.

    A codebook's last two values mark its beginning and its end.
    """

    model: CodebookLM

    @property
    def backbone(self) -> BackboneConfig:
        return self.model.config.backbone

    @property
    def logits_shape(self) -> tuple[int, ...]:
        return (self.model.codebooks, self.model.values)

    @property
    def begin(self) -> int:
        return self.model.values - 2

    @property
    def end(self) -> int:
        return self.model.values - 1

    def delayed(self, frames: Int[np.ndarray, "T K"]) -> Int[np.ndarray, "T+K-1 K"]:
        """Return the rows for `frames`, with each codebook shifted by its index."""
        max_delay = self.model.codebooks - 1
        columns = [
            np.pad(codes, (delay, max_delay - delay), constant_values=(self.begin, self.end))
            for delay, codes in enumerate(frames.T)
        ]
        return np.stack(columns, axis=1)

    def undelayed(self, rows: Int[np.ndarray, "L K"]) -> Int[np.ndarray, "L-K+1 K"]:
        """Return the frames that are complete. A mark that strays into one becomes code 0."""
        count = max(len(rows) - self.model.codebooks + 1, 0)
        columns = [codes[delay : delay + count] for delay, codes in enumerate(rows.T)]
        frames = np.stack(columns, axis=1)
        return np.where(frames < self.begin, frames, 0)

    def init_carry(self, slots: int, capacity: int, spec: SamplerSpec) -> DelayCarry:
        history = empty_history(slots, self.model.codebooks, spec)
        return DelayCarry(history, ended_at=jnp.zeros(slots, jnp.int32))

    def embed(
        self, params: Params, rows: Int[Array, "B branches T K"]
    ) -> Float[Array, "B branches T D"]:
        return call(self.model, params, rows, method="embed")

    def prefill(
        self,
        params: Params,
        carry: DelayCarry,
        hidden: Float[Array, "B branches T D"],
        rows: Int[Array, "B branches T K"],
        n_valid: Int[Array, " B"],
    ) -> DelayCarry:
        codes = jnp.where(rows[:, 0, :, -1:] == NO_CODE, NO_CODE, rows[:, 0])
        return carry._replace(history=update_history(carry.history, codes, n_valid))

    def sample(
        self,
        params: Params,
        carry: DelayCarry,
        hidden: Float[Array, "B branches D"],
        row: Int[Array, "B branches K"],
        settings: Settings,
        keys: PRNGKeyArray,
        step: Int[Array, " B"],
        spec: SamplerSpec,
    ) -> Sample:
        codebooks = self.model.codebooks
        carry = self.prefill(params, carry, hidden, row[:, :, None], jnp.ones_like(step))
        logits = call(self.model, params, hidden, method="logits")
        is_end_mark = jnp.zeros(self.logits_shape, bool).at[0, self.end].set(True)
        masked = (step < settings.min_steps)[:, None, None] & is_end_mark
        row, is_finite = sample_tokens(logits, carry.history, masked, settings, keys, step, spec)
        row = jnp.where(jnp.arange(codebooks) > step[:, None], self.begin, row)

        ends_now = (carry.ended_at == 0) & (step >= codebooks) & (row[:, 0] == self.end)
        ended_at = jnp.where(ends_now, step, carry.ended_at)
        # The last codebook of the frame before the end is sampled this many steps after it.
        is_complete = (ended_at > 0) & (step >= ended_at + codebooks - 2)
        stop = jnp.select([~is_finite, is_complete], [Stop.NOT_FINITE, Stop.AUDIO_END])
        row_log_probability = _row_log_probability(logits[:, 0], row, step)
        return Sample(carry._replace(ended_at=ended_at), row, stop, row_log_probability)

    def nll(self, params: Params, hidden: Float[Array, "B T-1 D"], batch: Batch) -> NLL:
        logits = call(self.model, params, hidden, method="logits")
        step = jnp.cumsum(batch.loss_mask[:, 1:], axis=1) - 1
        return NLL(-_row_log_probability(batch.tempered(logits), batch.rows[:, 1:], step))


def _row_log_probability(
    logits: Float[Array, "*rows K V"], row: Int[Array, "*rows K"], step: Int[Array, "*rows"]
) -> Float[Array, "*rows"]:
    """Sum over the codebooks that have begun. The others are given their mark, at no cost."""
    has_begun = jnp.arange(row.shape[-1]) <= step[..., None]
    return jnp.sum(log_probability(logits, row), axis=-1, where=has_begun)
