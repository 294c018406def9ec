"""Post-training on the model's own rollouts, or on pairs: GRPO and DPO."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from audex_jax.api.tts import TTS
from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath
from audex_jax.common.functions import name_of
from audex_jax.data.records import ManifestOptions
from audex_jax.options.presets import without_preset
from audex_jax.options.schema import POSITIVE_COUNT, VOICE_OPTIONS, Number, Options
from audex_jax.training.data import HELD_OUT, Data, PreferencePair, read_rows, split_rows
from audex_jax.training.feedback import OnPairs, OnRollouts
from audex_jax.training.methods import DPO, GRPO, Method
from audex_jax.training.monitor import Callback
from audex_jax.training.recipe import Recipe
from audex_jax.training.rollouts import Rollouts
from audex_jax.training.takes import HeldOutJudge
from audex_jax.training.trainer import Finetuned, Objective, Trainer, source_of

BETAS = {"grpo": 0.04, "dpo": 0.1}
GROUP_SIZE, EPSILON, FULL_RATE = 8, 0.2, 2e-6
LORA_RATE, NARROW = 2e-3, 128  # at that width; a wider layer adds up more of Adam's equal steps
ONE_TAKE = {"split": False, "best_of": 1, "retries": 0, "hooks": None, "state": None}


@dataclass(frozen=True, repr=False)
class Posttrained(Finetuned):
    """`rewards` are the mean of each step's takes. For given pairs they are DPO's margin."""

    rewards: dict[int, float]
    validation_rewards: dict[int, float]

    @property
    def _curves(self) -> dict[str, dict[int, float]]:
        return {"reward": self.rewards, "validation reward": self.validation_rewards}


def posttrain(
    tts: TTS,
    prompts: Data,
    out: StrPath,
    method: str = "grpo",
    reward: Any = "cer",
    *,
    group_size: int = GROUP_SIZE,
    beta: float | None = None,
    epsilon: float = EPSILON,
    num_iterations: int = 1,
    lowest_reward: float | None = None,
    validation: Data | float = HELD_OUT,
    optimizer: Any = None,
    judge: Any = None,
    callback: Callback | None = None,
    progress: bool = True,
    format: str | None = None,
    text_column: str | int | None = None,
    encoding: str | None = None,
    **options: Any,
) -> Posttrained:
    """Train a model toward a reward, with LoRA by default. `tts` itself is unchanged.

    Args:
        tts: The model to start from, which is also the reference policy.
        prompts: A manifest or a list of texts. For DPO, rows may hold `preferred` and `rejected`.
        out: The run's folder. Unfinished work in it is resumed.
        method: `grpo` or `dpo`.
        reward: `cer`, `wer`, another metric's name, a function of a `Speech`, or a dict from those
            to weights. Higher is better, so an error rate is negated, as is a name after `-`.
        group_size: The takes of each prompt.
        beta: The weight of the KL term (0.04), or DPO's beta (0.1).
        epsilon: How far GRPO lets the probability ratio move from 1.
        num_iterations: The updates on each step's rollouts.
        lowest_reward: What a silent, cut-off or failed take gets.
        validation: The share of prompts to hold out, or other prompts.
        optimizer: Any optax optimiser, in place of Adam and its schedule.
        judge: A Whisper or its name, or a function of `(samples, sample_rate)`.
        callback: A function of `(step, figures)`, called after each step and each validation.
        progress: Whether to show progress bars.
        format: Of a manifest that could mean two things, such as `ljspeech` or `lines`.
        text_column: The name of the column that holds the text, or its number from 1.
        encoding: Of a manifest that is not Unicode, such as `cp1250`.
        **options: Those of `finetune`, such as `steps`, and those of `speak`.
    """
    if not isinstance(method, str) or method not in BETAS:
        raise InputError(f"method should be grpo or dpo, not {method!r:.40}")
    tts, options = tts.for_preset(options.get("preset")), without_preset(options)
    has_logprobs = tts.score_name == "log_probability"
    if method == "grpo" and not has_logprobs:
        raise InputError(f"{tts.name} does not support grpo: Ming has no log-probability; use dpo")
    recipe = _take_recipe(options, tts, optimizer is not None)
    beta = Number(float, 0, 1e6, method == "dpo").check(
        "beta", BETAS[method] if beta is None else beta
    )
    iterations = POSITIVE_COUNT.check("num_iterations", num_iterations)
    chosen: Method = DPO(tts, recipe, iterations, beta)
    if method == "grpo":
        chosen = GRPO(tts, recipe, iterations, beta, Number(float, 0, 1).check("epsilon", epsilon))
    options = _speaking_options(options, tts, has_logprobs)
    size = Number(int, 2, 1024).check("group_size", group_size)
    if lowest_reward is not None:
        lowest_reward = Number(float, -math.inf, math.inf).check("lowest_reward", lowest_reward)

    trainer = Trainer(tts, out, recipe, optimizer, progress, callback)
    read = partial(read_rows, how=ManifestOptions(format, text_column, encoding), prompts=True)
    taught, held_out = split_rows(read(prompts), validation, recipe.seed, read)
    objective: Objective
    if any(isinstance(row.spoken, PreferencePair) for row in taught):
        if not isinstance(chosen, DPO):
            raise InputError(f"{taught[0].origin}: preferred and rejected takes are for dpo")
        objective = OnPairs(chosen, taught, held_out, options, HeldOutJudge(judge), progress)
    else:
        rollouts = Rollouts(tts, reward, judge, options, lowest_reward)
        described = {
            "reward": _described(reward),
            "judge": _described(judge),
            "lowest_reward": lowest_reward,
        }
        objective = OnRollouts(chosen, rollouts, size, taught, held_out, described)
    tuned, record = trainer.train(objective)
    curves = (record.curves[own.name] for own in fields(Posttrained)[2:])
    return Posttrained(tuned, trainer.folder, *curves)


def _take_recipe(options: Options, tts: TTS, has_optimizer: bool) -> Recipe:
    settings = {own.name: options.pop(own.name, None) for own in fields(Recipe)}
    if settings["null_dropout"]:
        raise InputError("null_dropout is for finetune: a rollout is always of its own text")
    if settings["learning_rate"] is None and not has_optimizer:
        for_lora = LORA_RATE * min(NARROW / tts.config.lm.backbone.hidden_size, 1)
        settings["learning_rate"] = FULL_RATE if settings["full"] else for_lora
    return Recipe.of(settings | {"null_dropout": 0}, tts, has_optimizer)


def _speaking_options(given: Options, tts: TTS, has_logprobs: bool) -> Options:
    options = {name: value for name, value in given.items() if value is not None}
    if refused := [name for name, off in ONE_TAKE.items() if options.get(name, off) != off]:
        raise InputError(f"posttrain does not support {refused[0]}: a rollout is one plain take")
    if has_logprobs:  # a model's default may leave nothing to explore
        options.setdefault("temperature", 1.0)
    options |= ONE_TAKE
    settings = tts.settings(**options)
    if has_logprobs and not settings["temperature"]:
        raise InputError("at temperature 0 every take of a prompt is the same; raise it")
    others = (*VOICE_OPTIONS, "negative_prompt", "language")
    return settings | {name: options[name] for name in others if name in options}


def _described(function: Any) -> Any:
    if isinstance(function, Mapping):
        return [[_described(own), weight] for own, weight in function.items()]
    if callable(function):
        return source_of(function)
    return function and (name_of(function) if hasattr(function, "transcribe") else str(function))
