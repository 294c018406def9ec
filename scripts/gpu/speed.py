"""One model at its published sizes, with the kernels and without. It prints its rows as JSON."""

import json
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

import audex_jax
from audex_jax.backend.devices import claim_gpu_share
from audex_jax.backend.memory import spare_bytes
from audex_jax.common.caching import size_in_bytes
from audex_jax.synthesis.pipeline import Pipeline
from sampling.settings import SamplerSpec
from sampling.step import empty_cache
from scripts.benchmarks.published import published_family
from scripts.benchmarks.speech import ModelSettings, count_layers, forced, load_random_model
from scripts.benchmarks.stopwatch import TEXTS, time_batch

SMALL_BATCHES = (1, 16)
FULL_BATCH = 64  # it is timed too if it fits
AUDIO_SECONDS = 2.0
CAPACITY = 512
STATE_SHARE = 2 / 3  # the rest of the spare memory is for prefill and the codec
GUIDANCE = {"audex-30b": {"cfg_scale": 1.5}}


def compare_kernels(alias: str, layers: int | None) -> list[dict[str, Any]]:
    """A row of speeds without the kernels and, if any passed its check, a row with them."""
    claim_gpu_share()
    with tempfile.TemporaryDirectory() as folder:
        family = published_family(alias, Path(folder))
        pipeline = load_random_model(family, ModelSettings(layers=layers))
        models = {"off": audex_jax.TTS(_without_kernels(pipeline))}
        if pipeline.placement.backend.kernels:
            models["on"] = audex_jax.TTS(pipeline)
        options = forced(pipeline.family, AUDIO_SECONDS) | GUIDANCE.get(alias, {})
        has_full_batch = _fits(pipeline, FULL_BATCH, is_guided=alias in GUIDANCE)

        # The first runs only compile, which the two models can do side by side.
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda tts: _time_batches(tts, options, SMALL_BATCHES), models.values()))
        batch_sizes = list(SMALL_BATCHES)
        if has_full_batch:
            batch_sizes.append(FULL_BATCH)
            for tts in models.values():  # the card may have no room for two full batches
                _time_batches(tts, options, [FULL_BATCH])

        rows = []
        for kernels, tts in models.items():
            labels = {"model": alias, "layers": count_layers(pipeline.family), "kernels": kernels}
            rows.append(labels | _time_batches(tts, options, batch_sizes))
        return rows


def _fits(pipeline: Pipeline, slots: int, is_guided: bool) -> bool:
    """Whether the card has room for the state of so many slots."""
    branches = 2 if is_guided else 1
    config = pipeline.runtime.decode_config(pipeline.family.head, SamplerSpec(branches))
    state_bytes = size_in_bytes(empty_cache.eval_shape(config, slots, CAPACITY))
    return state_bytes <= STATE_SHARE * spare_bytes(jax.local_devices()[0])


def _without_kernels(pipeline: Pipeline) -> Pipeline:
    """The same model with no kernel. It shares the weights, as a card has no room for two sets."""
    backend = replace(pipeline.placement.backend, kernels=frozenset())
    return Pipeline(pipeline.family, pipeline.params, replace(pipeline.placement, backend=backend))


def _time_batches(
    tts: audex_jax.TTS, options: dict[str, Any], batch_sizes: Sequence[int]
) -> dict[str, float]:
    """The timed columns of the table, by their titles."""
    columns = {}
    for slots in batch_sizes:
        # The engine would prefill equal prompts once, so each has its number.
        texts = [f"{index}. {TEXTS[index % len(TEXTS)]}" for index in range(slots)]
        speed = time_batch(tts, texts, seed=list(range(slots)), **options)
        columns[f"ms a step at {slots}"] = 1e3 * slots / speed.steps_per_second
        columns[f"RTF at {slots}"] = speed.rtf
    return columns


def main(alias: str, layers: str) -> None:
    """Print the rows. With `layers` at 0, the model has all that fit."""
    print(json.dumps(compare_kernels(alias, int(layers) or None)))


if __name__ == "__main__":
    main(*sys.argv[1:])
