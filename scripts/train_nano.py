"""Train `audex-nano`. Each stage keeps its work in a folder and resumes from it.

    python -m scripts.train_nano thinker|decoder|export [--work DIR]

`thinker` and `decoder` are independent, and run best at once with one core each. `export`
finishes whatever is left of them and writes the model.
"""

import argparse
import pickle
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from audex_jax.families import BUNDLED, DEFAULT_MODEL
from audex_jax.training.loop import Step, fit
from modeling.weights import Params
from scripts.nano import rows, thinker, voice
from scripts.nano.decoder import DecoderBatch, TrainableSpeechDecoder
from scripts.nano.export import export
from scripts.nano.lexicon import Lexicon, build_lexicon, build_tokenizer
from scripts.nano.optimizer import muon_and_adam

READINGS = 4_000
DECODER_STEPS = 6_000


class Stage(NamedTuple):
    """One stage of the thinker's training."""

    name: str
    steps: int
    seed: int
    curriculum: Callable[[float, np.random.Generator], tuple[int, int]]
    rate: float  # as a share of the full learning rates
    attention_weight: float
    echo_share: float


THINKER_STAGES = (
    Stage(
        "thinker",
        steps=17_000,
        seed=2,
        curriculum=thinker.curriculum,
        rate=1,
        attention_weight=0.3,
        echo_share=0,
    ),
    # With no positions, the thinker can lose its place between words that sound alike.
    Stage(
        "echoes",
        steps=3_000,
        seed=4,
        curriculum=thinker.echo_curriculum,
        rate=0.35,
        attention_weight=2,
        echo_share=0.7,
    ),
)


def load_or_make(path: Path, make: Callable[[], Any]) -> Any:
    """Load the pickle at `path`, after storing there what `make` returns if it is missing.

    These are scratch files, which only this script writes.
    """
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".partial")
        unfinished.write_bytes(pickle.dumps(make()))
        unfinished.replace(path)
    return pickle.loads(path.read_bytes())


def load_lexicon(work: Path) -> Lexicon:
    return load_or_make(work / "lexicon.pickle", build_lexicon)


def load_durations(work: Path) -> np.ndarray:
    def measure() -> np.ndarray:
        return voice.usual_durations(voice.read_aloud(400, np.random.default_rng(0)))

    return load_or_make(work / "durations.pickle", measure)


def load_recording(work: Path) -> voice.Recording:
    def record() -> voice.Recording:
        rng = np.random.default_rng(1)
        return voice.record(voice.read_aloud(READINGS, rng), load_durations(work), rng)

    return load_or_make(work / "recording.pickle", record)


def mean_logger(every: int = 100) -> Callable[[int, dict[str, float]], None]:
    """A `report` for `fit` that prints the mean of each metric over `every` steps."""
    history: defaultdict[str, list[float]] = defaultdict(list)
    start = time.monotonic()

    def report(step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            history[name].append(value)
        if step % every == 0:
            means = "  ".join(f"{name} {np.mean(values):.4f}" for name, values in history.items())
            print(f"step {step}  {time.monotonic() - start:.0f} s  {means}", flush=True)
            history.clear()

    return report


def train_thinker(work: Path) -> Params:
    """Train the thinker through all its stages, or resume, and return its parameters."""
    lexicon = load_lexicon(work)
    model = thinker.Thinker(lexicon)

    def train(params: Params, stage: Stage) -> Params:
        sampler = rows.RowSampler(lexicon, load_durations(work), stage.echo_share)

        def batch_at(step: int, _: Params) -> rows.RowBatch:
            rng = np.random.default_rng([stage.seed, step])
            length, speedup = stage.curriculum(step / stage.steps, rng)
            return sampler.batch(length, speedup, rng)

        optimizer = muon_and_adam(
            muon_rate=0.008 * stage.rate,
            adam_rate=0.004 * stage.rate,
            decay=0.03,
            steps=stage.steps,
            steady_share=0.25,
        )
        return fit(
            Step(partial(model.loss, attention_weight=stage.attention_weight), optimizer, params),
            params,
            batch_at,
            steps=stage.steps,
            folder=work / stage.name,
            report=mean_logger(),
        )

    params = model.init(jax.random.key(0))
    for stage in THINKER_STAGES:
        params = train(params, stage)
    return model.export_params(params)


def train_decoder(work: Path) -> Params:
    """Train the speech decoder, or resume, and return its parameters."""
    model = TrainableSpeechDecoder(load_recording(work))

    def batch_at(step: int, _: Params) -> DecoderBatch:
        return model.batch(step, step / DECODER_STEPS, np.random.default_rng([3, step]))

    optimizer = muon_and_adam(
        muon_rate=0.01, adam_rate=0.003, decay=0.02, steps=DECODER_STEPS, steady_share=0.4
    )
    params = model.init(jax.random.key(1))
    params = fit(
        Step(model.loss, optimizer, params),
        params,
        batch_at,
        steps=DECODER_STEPS,
        folder=work / "decoder",
        report=mean_logger(),
    )
    return model.export_params(params)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("stage", choices=("thinker", "decoder", "export"))
    parser.add_argument("--work", type=Path, default=Path("build/nano"))
    parser.add_argument("--out", type=Path, default=BUNDLED / DEFAULT_MODEL)
    options = parser.parse_args()
    if options.stage == "thinker":
        train_thinker(options.work)
    elif options.stage == "decoder":
        train_decoder(options.work)
    else:
        thinker_params = train_thinker(options.work)
        decoder_params = train_decoder(options.work)
        tokenizer = build_tokenizer(load_lexicon(options.work))
        export(options.out, tokenizer, thinker_params, decoder_params)


if __name__ == "__main__":
    main()
