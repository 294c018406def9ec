"""Sampling one token of the language model's own vocabulary at each step."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from modeling.backbone import LanguageModel
from modeling.config import BackboneConfig, LMConfig
from modeling.ops.dispatch import current_backend
from modeling.ops.matmul import row_block
from modeling.weights import Params, call
from sampling.guidance import is_linear
from sampling.sampler import History, empty_history, guide_slots, remember, sample_tokens
from sampling.scoring import NLL, Batch, in_spans, log_probability
from sampling.settings import SamplerSpec, Settings, Stop
from sampling.step import Rows, Sample


def is_among(ids: Int[Array, "*shape"], members: tuple[int, ...]) -> Bool[Array, "*shape"]:
    return sum((ids == member for member in members), jnp.zeros(ids.shape, bool))


@dataclass(frozen=True)
class TokenHead:
    """A row is one token id."""

    lm: LMConfig
    eos: tuple[int, ...]
    audio_end: tuple[int, ...] = ()
    min_steps_bars_eos: bool = True
    codes: range = range(0)  # the codec's tokens
    samples_only_codes: ClassVar[bool] = False  # and `audio_end`, whatever the request allows

    @property
    def backbone(self) -> BackboneConfig:
        return self.lm.backbone

    @property
    def logits_shape(self) -> tuple[int, ...]:
        return (self.lm.vocab_size,)

    @property
    def head_rows(self) -> range:
        """The whole blocks of the head that hold the codes."""
        block = row_block(self.lm.vocab_size)
        return range(self.codes.start // block * block, -(-self.codes.stop // block) * block)

    def init_carry(self, slots: int, capacity: int, spec: SamplerSpec) -> History:
        return empty_history(slots, 1, spec)

    def embed(self, params: Params, rows: Rows) -> Float[Array, "B branches T D"]:
        return call(LanguageModel(self.lm), params, rows, method="embed")

    def prefill(
        self,
        params: Params,
        carry: History,
        hidden: Float[Array, "B branches T D"],
        rows: Rows,
        n_valid: Int[Array, " B"],
    ) -> History:
        return remember(carry, rows[:, 0, :, None], n_valid)

    def barred(self, settings: Settings, step: Int[Array, " B"]) -> Shaped[Array, "B N"]:
        """A GPU fuses a mask into the sampler. A CPU would copy the logits, so it gets ids."""
        stops, size = self.audio_end + self.eos * self.min_steps_bars_eos, self.lm.vocab_size
        is_early = (step < settings.min_steps)[:, None]
        if current_backend().platform == "cpu":
            return jnp.where(is_early, jnp.array(stops, jnp.int32), size)
        return is_early & is_among(jnp.arange(size), stops)

    def sample(
        self,
        params: Params,
        carry: History,
        hidden: Float[Array, "B branches D"],
        row: Rows,
        settings: Settings,
        keys: PRNGKeyArray,
        step: Int[Array, " B"],
        spec: SamplerSpec,
    ) -> Sample:
        carry = remember(carry, row[:, :1, None], jnp.ones_like(step))
        project = partial(call, LanguageModel(self.lm), params, method="logits")
        # Guiding the head's input takes half the work of guiding its output.
        guides_input = is_linear(settings, spec.hooks)
        inputs = guide_slots(hidden, settings, step, spec) if guides_input else hidden
        needs_all = spec.records or spec.hooks.logits or not guides_input
        if (spec.codes_only or self.samples_only_codes) and not needs_all:
            ends = (jnp.full_like(step, end) for end in self.audio_end)
            others = jnp.stack([jnp.maximum(settings.allowed_special_token, 0), *ends], axis=1)
            arguments = (inputs, self.head_rows, others)
            logits = call(LanguageModel(self.lm), params, *arguments, method="some_logits")
        else:
            logits = project(inputs)
        barred = self.barred(settings, step)[:, None]
        by_branch = logits.reshape(len(step), -1, 1, self.lm.vocab_size)
        tokens, finite = sample_tokens(by_branch, carry, barred, settings, keys, step, spec)
        token = tokens[:, 0]
        reasons = [~finite, is_among(token, self.eos), is_among(token, self.audio_end)]
        stop = jnp.select(reasons, [Stop.NOT_FINITE, Stop.EOS, Stop.AUDIO_END])
        is_mixed = guides_input and spec.branches == 2
        unguided = project(hidden[:, 0]) if is_mixed else by_branch[:, 0, 0]
        return Sample(carry, token, stop, log_probability(unguided, token))

    def nll(self, params: Params, hidden: Float[Array, "B T-1 D"], batch: Batch) -> NLL:
        def score(hidden: Float[Array, "B S D"], tokens: Int[Array, "B S"]) -> Float[Array, "B S"]:
            logits = call(LanguageModel(self.lm), params, hidden, method="logits")
            return -log_probability(batch.tempered(logits), tokens)

        return NLL(in_spans(score, hidden, batch.rows[:, 1:], self.lm.vocab_size))
