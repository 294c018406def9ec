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
from modeling.weights import Params
from scripts.nano.corpus import sentences

TEMPERATURE, COOLER, PROMPTS, STEPS = 2.0, 1.0, 400, 50
REWARD_JUDGE, HELD_OUT_JUDGE, MAX_STEPS = "whisper-tiny", "whisper-base", 400
RATE, GAIN_RATE = 1e-4, 8e-3
FOLDER = Path("results/grpo")


def _adam(rate: float) -> optax.GradientTransformation:
    return optax.adam(optax.cosine_decay_schedule(rate, STEPS, 0.1))


def _labels(params: Params) -> Params:
    """A step's 32 rewards can steer the last norm's few gains quickly, but no matrix."""

    def label(keys: tuple[Any, ...], _: Any) -> str:
        return "gain" if path_of(keys) == "backbone/norm/gain" else "other"

    return jax.tree.map_with_path(label, params)


def compare() -> None:
    """It resumes. The prompts are WordNet's examples, from Debian's `wordnet-base`."""
    examples = sorted({f"{own.capitalize()}." for own in sentences()[0] if 30 <= len(own) <= 50})
    prompts, tts = random.Random(0).sample(examples, PROMPTS), audex_jax.load(dtype="float32")
    start = time.monotonic()
    run = audex_jax.posttrain(
        tts,
        prompts,
        FOLDER / "run",
        judge=REWARD_JUDGE,
        language="en",
        temperature=TEMPERATURE,
        max_steps=MAX_STEPS,
        steps=STEPS,
        full=True,
        optimizer=optax.partition({"gain": _adam(GAIN_RATE), "other": _adam(RATE)}, _labels),
        save_every=10,
        validation=0,
    )
    print(f"{run}, in {(time.monotonic() - start) / 60:.0f} minutes")
    cells: list[dict[str, Any]] = [
        {"name": "base", "temperature": TEMPERATURE},
        {"name": "GRPO", "temperature": TEMPERATURE, "adapter": run.folder},
        {"name": f"base at {COOLER}", "temperature": COOLER},
    ]
    out, more = FOLDER / "results", dict[str, Any](judge=HELD_OUT_JUDGE, max_steps=MAX_STEPS)
    print(eval.run(tts, "en-24", grid=cells, seeds=3, metrics="duration", out=out, **more))
