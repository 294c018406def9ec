"""What post-training learns from in each step: rollouts, or pairs that were given."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float
from tqdm import tqdm

from audex_jax.api.tts import TTS
from audex_jax.common.errors import InputError
from audex_jax.options.schema import VOICE_OPTIONS, Options, numeric
from audex_jax.synthesis.speech import Speech
from audex_jax.training.data import PreferencePair, TrainingRow
from audex_jax.training.finetuning import digest_of, examples_of
from audex_jax.training.methods import DPO, ExamplePair, Method, Part
from audex_jax.training.record import RunRecord
from audex_jax.training.rollouts import Rollouts
from audex_jax.training.takes import HeldOutJudge, takes_of
from audex_jax.training.trainer import Figures, Objective
from modeling.weights import Params


class _ByMethod(Objective):
    def __init__(self, method: Method, count: int) -> None:
        self._method, self._count, self.iterations = method, count, method.iterations

    def loss(self, params: Params, part: Part) -> tuple[Float[Array, ""], dict[str, Any]]:
        terms = {name: own / part.total for name, own in self._method.terms(params, part).items()}
        return terms.pop("loss"), terms

    def _indices(self, step: int) -> list[int]:
        """Each epoch is shuffled. Every step has as many rows, so that its shapes repeat."""
        recipe = self._method.recipe
        size = min(recipe.batch_size * recipe.accumulate, self._count)
        epoch, turn = divmod(step, math.ceil(self._count / size))
        order = np.random.default_rng([recipe.seed, epoch]).permutation(self._count)
        return order.take(range(turn * size, (turn + 1) * size), mode="wrap").tolist()


class OnRollouts(_ByMethod):
    def __init__(
        self,
        method: Method,
        rollouts: Rollouts,
        group_size: int,
        taught: list[TrainingRow],
        held_out: list[TrainingRow],
        described: dict[str, Any],
    ) -> None:
        super().__init__(method, len(taught))
        self._rollouts, self._group_size, self._described = rollouts, group_size, described
        self._taught, self._held_out = taught, held_out[: method.recipe.validation_samples]
        self._judge = HeldOutJudge(rollouts.judge, rollouts.options.get("language"))
        self._digest = rollouts.checked_digest([*taught, *self._held_out])

    @property
    def identity(self) -> dict[str, Any]:
        own = {"data": self._digest, "sampling": numeric(self._rollouts.options)}
        return self._method.identity | own | {"group_size": self._group_size} | self._described

    def parts(
        self, step: int, model: Callable[[], TTS], record: RunRecord
    ) -> tuple[list[Part], Figures]:
        tts, rows = model(), [self._taught[index] for index in self._indices(step)]
        entropy, lowest = (
            (self._method.recipe.seed, step),
            record.curves["lowest_rewards"].get(step),
        )
        groups, figures = self._rollouts.groups(tts, rows, self._group_size, entropy, lowest)
        return self._method.parts(groups, tts), figures

    def validate(self, model: Callable[[], TTS]) -> tuple[Figures, list[Speech]]:
        if not (rows := self._held_out):
            return {}, []
        takes, _, figures = self._rollouts.rewarded(model(), rows, range(len(rows)), None)
        figures = {"reward": figures["reward"], "failed": figures["failed"]}
        is_known = self._rollouts.reward == "cer" and self._rollouts.lowest_reward is None
        figures |= {"cer": -figures["reward"]} if is_known else self._judge.figures(takes)
        return figures, list(filter(None, takes))


class OnPairs(_ByMethod):
    def __init__(
        self,
        method: DPO,
        taught: list[TrainingRow],
        held_out: list[TrainingRow],
        options: Options,
        judge: HeldOutJudge,
        progress: bool,
    ) -> None:
        super().__init__(method, len(taught))
        tts, voice = method.tts, {name: options.get(name) for name in VOICE_OPTIONS}

        def pair_of(row: TrainingRow) -> ExamplePair:
            if not isinstance(row.spoken, PreferencePair):
                raise InputError(f"{row.origin}: give preferred and rejected, as other rows do")
            takes = examples_of(tts, [replace(row, spoken=own) for own in row.spoken], voice, False)
            if any(len(own) > 1 for own in takes):
                raise InputError(f"{row.origin}: a take of a pair must be one piece")
            preferred, rejected = (replace(own, settings={}) for (own,) in takes)
            return preferred, rejected

        rows = tqdm(taught + held_out, "preparing", unit="row", disable=not progress, delay=1)
        pairs = list(map(pair_of, rows))
        self._dpo, self._judge, self._evaluate = method, judge, jax.jit(self.loss)
        self._taught, self._held_out = pairs[: len(taught)], pairs[len(taught) :]
        self._requests = [
            options | row.voice_under(voice, tts.family) | {"text": row.text}
            for row in held_out[: method.recipe.validation_samples]
        ]

    @property
    def identity(self) -> dict[str, Any]:
        sets = {"data": self._taught, "validation": self._held_out}
        return self._dpo.identity | {k: digest_of(list(chain(*v))) for k, v in sets.items()}

    def loss(self, params: Params, part: Part) -> tuple[Float[Array, ""], dict[str, Any]]:
        value, terms = super().loss(params, part)
        return value, terms | {"reward": terms["margin"]}

    def parts(
        self, step: int, model: Callable[[], TTS], record: RunRecord
    ) -> tuple[list[Part], Figures]:
        pairs = [self._taught[index] for index in self._indices(step)]
        return self._dpo.of_pairs(pairs, self._dpo.recipe.seed, step), {}

    def validate(self, model: Callable[[], TTS]) -> tuple[Figures, list[Speech]]:
        if not self._held_out:
            return {}, []
        tts, figures = model(), Counter[str]()
        for part in self._dpo.of_pairs(self._held_out):
            value, terms = jax.tree.map(float, self._evaluate(tts.params["lm"], part))
            figures.update(terms | {"loss": value})
        takes = takes_of(tts, self._requests)
        return {**figures, **self._judge.figures(takes)}, list(filter(None, takes))
