"""The task of drawing one token of the language model's own vocabulary at each step."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from modeling.backbone import LanguageModel
from modeling.config import BackboneConfig, LMConfig
from modeling.ops.matmul import row_block
from modeling.weights import Params, call
from sampling.filters import guide
from sampling.sampler import History, draw_tokens, empty_history, remember
from sampling.scoring import Batch, Surprise, in_spans, log_probability
from sampling.settings import Plan, Settings, Stop
from sampling.step import Draw, Rows


def is_among(ids: Int[Array, "*shape"], members: tuple[int, ...]) -> Bool[Array, "*shape"]:
    return sum((ids == member for member in members), jnp.zeros(ids.shape, bool))


@dataclass(frozen=True)
class TokenTask:
    """A row is one token id."""

    lm: LMConfig
    eos: tuple[int, ...]
    audio_end: tuple[int, ...] = ()
    min_steps_bars_eos: bool = True
    codes: range = range(0)  # the codec's tokens
    draws_only_codes: ClassVar[bool] = False  # and `audio_end`, whatever the request allows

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

    def init_carry(self, slots: int, capacity: int, plan: Plan) -> History:
        return empty_history(slots, 1, plan)

    def embed(self, params: Params, rows: Rows) -> Float[Array, "B lanes T D"]:
        return call(LanguageModel(self.lm), params, rows, method="embed")

    def absorb(
        self,
        params: Params,
        carry: History,
        hidden: Float[Array, "B lanes T D"],
        rows: Rows,
        n_valid: Int[Array, " B"],
    ) -> History:
        return remember(carry, rows[:, 0, :, None], n_valid)

    def barred(self, settings: Settings, step: Int[Array, " B"]) -> Bool[Array, "B V"]:
        stops = self.audio_end + self.eos * self.min_steps_bars_eos
        is_stop = is_among(jnp.arange(self.lm.vocab_size), stops)
        return (step < settings.min_steps)[:, None] & is_stop

    def draw(
        self,
        params: Params,
        carry: History,
        hidden: Float[Array, "B lanes D"],
        row: Rows,
        settings: Settings,
        keys: PRNGKeyArray,
        step: Int[Array, " B"],
        plan: Plan,
    ) -> Draw:
        carry = remember(carry, row[:, :1, None], jnp.ones_like(step))
        head = partial(call, LanguageModel(self.lm), params, method="logits")
        # The head is linear, so guiding its input gives the guided logits for half the work.
        guided = jax.vmap(guide)(hidden, settings.cfg_scale)
        if (plan.codes_only or self.draws_only_codes) and not (plan.records or plan.hooks.logits):
            ends = (jnp.full_like(step, end) for end in self.audio_end)
            others = jnp.stack([jnp.maximum(settings.allowed_special_token, 0), *ends], axis=1)
            arguments = (guided, self.head_rows, others)
            logits = call(LanguageModel(self.lm), params, *arguments, method="some_logits")
        else:
            logits = head(guided)
        barred = self.barred(settings, step)[:, None]
        one_lane = logits[:, None, None]
        tokens, finite = draw_tokens(one_lane, carry, barred, settings, keys, step, plan)
        token = tokens[:, 0]
        reasons = [~finite, is_among(token, self.eos), is_among(token, self.audio_end)]
        stop = jnp.select(reasons, [Stop.NOT_FINITE, Stop.EOS, Stop.AUDIO_END])
        unguided = logits if plan.lanes == 1 else head(hidden[:, 0])
        return Draw(carry, token, stop, log_probability(unguided, token))

    def surprise(self, params: Params, hidden: Float[Array, "B T-1 D"], batch: Batch) -> Surprise:
        def score(hidden: Float[Array, "B S D"], tokens: Int[Array, "B S"]) -> Float[Array, "B S"]:
            logits = call(LanguageModel(self.lm), params, hidden, method="logits")
            return -log_probability(logits, tokens)

        return Surprise(in_spans(score, hidden, batch.rows[:, 1:], self.lm.vocab_size))
