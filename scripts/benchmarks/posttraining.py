"""GRPO on `audex-nano` at a temperature at which it errs, beside simply lowering that."""

import random
import time
from pathlib import Path
from typing import Any

import jax
import optax

import audex_jax
import eval
from modeling.axes import path_of

TEMPERATURE = 2.0
LOWER_TEMPERATURE = 1.0
NUM_PROMPTS = 400
TRAINING_STEPS = 50
MAX_STEPS = 400  # of a take
REWARD_JUDGE = "whisper-tiny"
EVALUATION_JUDGE = "whisper-base"
LEARNING_RATE = 1e-4
GAIN_LEARNING_RATE = 8e-3
FOLDER = Path("results/grpo")


def evaluate_grpo() -> None:
    """Post-train `audex-nano`, and print its CER before and after. A second run resumes."""
    prompts = _choose_prompts()
    tts = audex_jax.load(dtype="float32")
    start = time.monotonic()
    run = audex_jax.posttrain(
        tts,
        prompts,
        FOLDER / "run",
        judge=REWARD_JUDGE,
        language="en",
        temperature=TEMPERATURE,
        max_steps=MAX_STEPS,
        steps=TRAINING_STEPS,
        full=True,
        optimizer=_build_optimizer(),
        save_every=10,
        validation=0,
    )
    print(f"{run}, in {(time.monotonic() - start) / 60:.0f} minutes")
    cells: list[dict[str, Any]] = [
        {"name": "base", "temperature": TEMPERATURE},
        {"name": "GRPO", "temperature": TEMPERATURE, "adapter": run.folder},
        {"name": f"base at {LOWER_TEMPERATURE}", "temperature": LOWER_TEMPERATURE},
    ]
    results = eval.run(
        tts,
        "en-24",
        grid=cells,
        seeds=3,
        metrics="duration",
        out=FOLDER / "results",
        judge=EVALUATION_JUDGE,
        max_steps=MAX_STEPS,
    )
    print(results)


def _choose_prompts() -> list[str]:
    """Short sentences among WordNet's examples, from Debian's `wordnet-base`."""
    from scripts.nano.corpus import sentences  # it needs the extra `nano`, as no other part does

    examples, _ = sentences()
    prompts = {f"{text.capitalize()}." for text in examples if 30 <= len(text) <= 50}
    return random.Random(0).sample(sorted(prompts), NUM_PROMPTS)


def _build_optimizer() -> optax.GradientTransformation:
    """Adam, with a higher rate for the last norm's gains.

    A step's 32 rewards can steer those few gains quickly, but no matrix.
    """

    def adam(rate: float) -> optax.GradientTransformation:
        return optax.adam(optax.cosine_decay_schedule(rate, TRAINING_STEPS, alpha=0.1))

    def label(keys: tuple[Any, ...], _: Any) -> str:
        return "gain" if path_of(keys) == "backbone/norm/gain" else "other"

    optimizers = {"gain": adam(GAIN_LEARNING_RATE), "other": adam(LEARNING_RATE)}
    return optax.partition(optimizers, lambda params: jax.tree.map_with_path(label, params))
