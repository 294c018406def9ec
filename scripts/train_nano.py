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
from functools import partial, reduce
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from audex_jax.families import BUNDLED, DEFAULT_MODEL
from audex_jax.training.loop import fit
from modeling.weights import Params
from scripts.nano import rows, thinker, voice
from scripts.nano.decoder import Decoder
from scripts.nano.export import export
from scripts.nano.lexicon import build_lexicon, build_tokenizer
from scripts.nano.optimizer import muon_and_adam

READINGS, DECODER_STEPS = 4_000, 6_000


class Stage(NamedTuple):
    name: str
    steps: int
    seed: int
    curriculum: Callable[[float, np.random.Generator], tuple[int, int]]
    rate: float
    attention_weight: float
    echo_share: float


THINKER_STAGES = (
    Stage("thinker", 17_000, 2, thinker.curriculum, rate=1, attention_weight=0.3, echo_share=0),
    # With no positions, the thinker can lose its place between words that sound alike.
    Stage(
        "echoes", 3_000, 4, thinker.echo_curriculum, rate=0.35, attention_weight=2, echo_share=0.7
    ),
)


def kept(path: Path, make: Callable[[], Any]) -> Any:
    """What `make` returns, computed once. These are this script's own scratch files."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".partial")
        unfinished.write_bytes(pickle.dumps(make()))
        unfinished.replace(path)
    return pickle.loads(path.read_bytes())


def lexicon_in(work: Path) -> Any:
    return kept(work / "lexicon.pickle", build_lexicon)


def durations_in(work: Path) -> Any:
    def measure() -> np.ndarray:
        return voice.usual_durations(voice.read_aloud(400, np.random.default_rng(0)))

    return kept(work / "durations.pickle", measure)


def recording_in(work: Path) -> Any:
    def record() -> voice.Recording:
        rng = np.random.default_rng(1)
        return voice.record(voice.read_aloud(READINGS, rng), durations_in(work), rng)

    return kept(work / "recording.pickle", record)


def log_means(every: int = 100) -> Callable[[int, dict[str, float]], None]:
    sums: defaultdict[str, list[float]] = defaultdict(list)
    start = time.monotonic()

    def report(step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            sums[name].append(value)
        if step % every == 0:
            means = "  ".join(f"{name} {np.mean(values):.4f}" for name, values in sums.items())
            print(f"step {step}  {time.monotonic() - start:.0f} s  {means}", flush=True)
            sums.clear()

    return report


def train_thinker(work: Path) -> Params:
    lexicon = lexicon_in(work)
    model = thinker.Thinker(lexicon)

    def train(params: Params, stage: Stage) -> Params:
        source = rows.Rows(lexicon, durations_in(work), stage.echo_share)

        def batch_at(step: int, _: Params) -> rows.RowBatch:
            rng = np.random.default_rng([stage.seed, step])
            return source.batch(*stage.curriculum(step / stage.steps, rng), rng)

        rates = (0.008 * stage.rate, 0.004 * stage.rate)
        return fit(
            partial(model.loss, attention_weight=stage.attention_weight),
            params,
            muon_and_adam(*rates, 0.03, steps=stage.steps, steady_share=0.25),
            batch_at,
            steps=stage.steps,
            folder=work / stage.name,
            report=log_means(),
        )

    return model.tables(reduce(train, THINKER_STAGES, model.init(jax.random.key(0))))


def train_decoder(work: Path) -> Params:
    model = Decoder(recording_in(work))
    params = fit(
        model.loss,
        model.init(jax.random.key(1)),
        muon_and_adam(0.01, 0.003, 0.02, steps=DECODER_STEPS, steady_share=0.4),
        lambda step, _: model.batch(step, step / DECODER_STEPS, np.random.default_rng([3, step])),
        steps=DECODER_STEPS,
        folder=work / "decoder",
        report=log_means(),
    )
    return model.tables(params)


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
        trained = train_thinker(options.work), train_decoder(options.work)
        export(options.out, build_tokenizer(lexicon_in(options.work)), *trained)


if __name__ == "__main__":
    main()
