"""Drawing a frame's first code from the backbone, and its other codes from a tower."""

from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from modeling.backbone import BackboneState
from modeling.config import BackboneConfig
from modeling.ops.top_k import Filters, sample_top_k
from modeling.tower import TowerLM, TowerState
from modeling.weights import Params, call
from sampling import filters
from sampling.sampler import History, draw_tokens, empty_history, remember
from sampling.scoring import Batch, Surprise, log_probability
from sampling.settings import Plan, Settings, Stop
from sampling.step import Draw

END = 0  # among the candidates for the main token; the first codebook's values follow it
SECOND_DRAW = Filters(temperature=1.0, top_k=30, top_p=0.95, min_p=0.0, before_top_k=True)


class TowerRows(NamedTuple):
    own: Int[Array | np.ndarray, "*rows 1+K"]
    # The tower reads a prompt one row ahead. For a row that was drawn, this is not used.
    following: Int[Array | np.ndarray, "*rows 1+K"]


class TowerCarry(NamedTuple):
    history: History
    floors: TowerState


def redraw_repeats(
    logits: filters.Logits,
    history: filters.History,
    token: Int[Array, ""],
    uniform: Float[Array, ""],
    settings: Settings,
    step: Int[Array, ""],
) -> Int[Array, ""]:
    """Fish's rule: the prompt counts, and the second draw is random even after a greedy one."""
    recent = filters.latest(history, settings.repetition_aware_window)
    second = sample_top_k(logits, uniform, SECOND_DRAW, count=32, keeps_crossing=True)
    repeats = filters.is_repeated(token, history, recent, settings)
    return jnp.where(repeats, second, token)


def draw_code(
    logits: filters.Logits, uniform: Float[Array, ""], settings: Settings
) -> Int[Array, ""]:
    """Top-p is measured before top-k. The code that crosses it is dropped, unless it is best."""
    own = Filters(
        settings.temperature, settings.codebook_top_k, settings.top_p, settings.min_p, True
    )
    return sample_top_k(logits, uniform, own, count=len(logits), keeps_crossing=False)


@dataclass(frozen=True)
class TowerTask:
    model: TowerLM
    eos: int
    codebook_size: int  # of the later codebooks, whose heads' excess is never drawn

    @property
    def backbone(self) -> BackboneConfig:
        return self.model.config.backbone

    @property
    def logits_shape(self) -> tuple[int, ...]:
        return (1 + self.model.tower.values,)

    def init_carry(self, slots: int, capacity: int, plan: Plan) -> TowerCarry:
        tower = self.model.tower
        floors = (BackboneState.empty(tower.floor, slots, capacity) for _ in range(tower.floors))
        return TowerCarry(empty_history(slots, 1, plan), tuple(floors))

    def embed(self, params: Params, rows: TowerRows) -> Float[Array, "B lanes T D"]:
        return call(self.model, params, rows.own, method="embed")

    def absorb(
        self,
        params: Params,
        carry: TowerCarry,
        hidden: Float[Array, "B lanes T D"],
        rows: TowerRows,
        n_valid: Int[Array, " B"],
    ) -> TowerCarry:
        own, following = rows.own[:, 0], rows.following[:, 0]
        climb = partial(call, self.model, params, method="climb")
        _, floors = climb(hidden[:, 0], own, following, carry.floors, n_valid)
        return TowerCarry(remember(carry.history, self._as_candidates(own), n_valid), floors)

    def draw(
        self,
        params: Params,
        carry: TowerCarry,
        hidden: Float[Array, "B lanes D"],
        row: TowerRows,
        settings: Settings,
        keys: PRNGKeyArray,
        step: Int[Array, " B"],
        plan: Plan,
    ) -> Draw:
        tower = self.model.tower
        history = remember(carry.history, self._as_candidates(row.own), jnp.ones_like(step))
        main_keys, code_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
        logits = call(self.model, params, hidden, method="logits")[:, :, None]
        barred = (step < settings.min_steps)[:, None, None] & (jnp.arange(logits.shape[-1]) == END)
        main, finite = draw_tokens(
            logits, history, barred, settings, main_keys, step, plan, redraw_repeats
        )

        first = jnp.maximum(main - 1, 0)
        token = jnp.where(main == END, self.eos, tower.first_audio_token + first)
        following = jnp.zeros_like(row.own).at[..., 0].set(token).at[..., 1].set(first)
        uniforms = jax.vmap(lambda key: jax.random.uniform(key, (tower.codebooks,)))(code_keys)
        code_logits = []

        def choose(book: int, logits: Float[Array, "B 1 V"]) -> Int[Array, "B 1"]:
            code_logits.append(logits)
            drawable = logits[:, 0, : self.codebook_size]
            return jax.vmap(draw_code)(drawable, uniforms[:, book], settings)[:, None]

        climb = partial(call, self.model, params, method="climb")
        following, floors = climb(hidden, row.own, following, carry.floors, None, choose)
        later = jnp.stack(code_logits, axis=2)
        total = reduce(jnp.add, code_logits)  # which fuses, where summing `later` would not
        reasons = [~finite | ~jnp.isfinite(total.sum(axis=(1, 2))), main[:, 0] == END]
        drawn = TowerRows(following[:, 0], jnp.zeros_like(following[:, 0]))
        stop = jnp.select(reasons, [Stop.NOT_FINITE, Stop.EOS])
        likelihood = self._of_row(logits[:, 0], later, following)
        return Draw(TowerCarry(history, floors), drawn, stop, likelihood[:, 0])

    def surprise(self, params: Params, hidden: Float[Array, "B T-1 D"], batch: Batch) -> Surprise:
        rows = batch.rows.own
        main, later = call(self.model, params, hidden, rows, method="forced")
        return Surprise(-self._of_row(main, later, rows[:, 1:]))

    def _of_row(
        self,
        main: Float[Array, "B T 1+V"],
        later: Float[Array, "B T K-1 V"],
        rows: Int[Array, "B T 1+K"],
    ) -> Float[Array, "B T"]:
        """The log-probability of each row. The codes beside an end token mean nothing."""
        is_audio = self.model.is_audio(rows)
        of_codes = log_probability(later, rows[..., 2:]).sum(axis=-1, where=is_audio[..., None])
        return log_probability(main, jnp.where(is_audio, 1 + rows[..., 1], END)) + of_codes

    def _as_candidates(self, rows: Int[Array | np.ndarray, "B T 1+K"]) -> Int[Array, "B T 1"]:
        return jnp.where(self.model.is_audio(jnp.asarray(rows)), 1 + rows[..., 1], -1)[..., None]
