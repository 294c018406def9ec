"""Sampling one token of the language model's own vocabulary at each step."""

import math
from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from modeling.backbone import LanguageModel
from modeling.config import BackboneConfig, LMConfig
from modeling.ops.dispatch import current_backend
from modeling.ops.matmul import row_block
from modeling.weights import Params, call
from sampling.guidance import is_linear
from sampling.sampler import History, empty_history, guide_slots, sample_tokens, update_history
from sampling.scoring import NLL, Batch, in_spans, log_probability
from sampling.settings import SamplerSpec, Settings, Stop
from sampling.step import Rows, Sample


def is_among(ids: Int[Array, "*shape"], members: tuple[int, ...]) -> Bool[Array, "*shape"]:
    """Whether each of `ids` is one of a few `members`."""
    return sum((ids == member for member in members), jnp.zeros(ids.shape, bool))


@dataclass(frozen=True)
class TokenHead:
    """The head of a plain language model. A row is one token id."""

    lm: LMConfig
    eos: tuple[int, ...]
    audio_end: tuple[int, ...] = ()
    min_steps_masks_eos: bool = True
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
        """The rows of the output matrix that hold the codes, widened to whole blocks."""
        block = row_block(self.lm.vocab_size)
        first_block = self.codes.start // block
        end_block = math.ceil(self.codes.stop / block)
        return range(first_block * block, end_block * block)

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
        return update_history(carry, rows[:, 0, :, None], n_valid)

    def masked(self, settings: Settings, step: Int[Array, " B"]) -> Shaped[Array, "B N"]:
        """Return the tokens that may not be sampled at this step, as a mask or as ids."""
        stops = self.audio_end + self.eos if self.min_steps_masks_eos else self.audio_end
        size = self.lm.vocab_size
        is_early = (step < settings.min_steps)[:, None]
        # A GPU fuses a mask into the sampler. A CPU would copy the logits, so it gets ids.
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
        carry = update_history(carry, row[:, :1, None], jnp.ones_like(step))
        # Guiding the head's input takes half the work of guiding its output.
        guides_input = is_linear(settings, spec.hooks)
        inputs = guide_slots(hidden, settings, step, spec) if guides_input else hidden
        needs_all_logits = spec.records or spec.hooks.logits or not guides_input
        if (spec.codes_only or self.samples_only_codes) and not needs_all_logits:
            logits = self._code_logits(params, inputs, settings)
        else:
            logits = self._logits(params, inputs)

        masked = self.masked(settings, step)[:, None]
        by_branch = logits.reshape(len(step), -1, 1, self.lm.vocab_size)
        tokens, is_finite = sample_tokens(by_branch, carry, masked, settings, keys, step, spec)
        token = tokens[:, 0]
        reasons = [~is_finite, is_among(token, self.eos), is_among(token, self.audio_end)]
        stop = jnp.select(reasons, [Stop.NOT_FINITE, Stop.EOS, Stop.AUDIO_END])

        if guides_input and spec.branches == 2:
            unguided = self._logits(params, hidden[:, 0])
        else:
            unguided = by_branch[:, 0, 0]
        return Sample(carry, token, stop, log_probability(unguided, token))

    def nll(self, params: Params, hidden: Float[Array, "B T-1 D"], batch: Batch) -> NLL:
        def score(
            head_params: Params, hidden: Float[Array, "B S D"], tokens: Int[Array, "B S"]
        ) -> Float[Array, "B S"]:
            logits = self._logits(params | head_params, hidden)
            return -log_probability(batch.tempered(logits), tokens)

        name = "embedding" if self.lm.tied_head else "head"
        targets = batch.rows[:, 1:]
        return NLL(in_spans(score, {name: params[name]}, hidden, targets, self.lm.vocab_size))

    def _logits(self, params: Params, hidden: Float[Array, "*rows D"]) -> Float[Array, "*rows V"]:
        return call(LanguageModel(self.lm), params, hidden, method="logits")

    def _code_logits(
        self, params: Params, hidden: Float[Array, "B D"], settings: Settings
    ) -> Float[Array, "B V"]:
        """Return logits that are right only for the codes, the special token and `audio_end`."""
        special = jnp.maximum(settings.allowed_special_token, 0)
        ends = [jnp.full(len(hidden), end, jnp.int32) for end in self.audio_end]
        others = jnp.stack([special, *ends], axis=1)
        model = LanguageModel(self.lm)
        return call(model, params, hidden, self.head_rows, others, method="some_logits")
