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
from scripts.benchmarks.speech import TEXTS, forced, random_model

SLOTS, FULL_BATCH, SECONDS = (1, 16), 64, 2.0
CAPACITY, STATE_SHARE = 512, 2 / 3  # the rest of the spare memory is for prefill and the codec
GUIDED = {"audex-30b": {"cfg_scale": 1.5}}


def compare(alias: str, layers: int | None) -> list[dict[str, Any]]:
    claim_gpu_share()
    flags = {"dtype": "bfloat16", "quantize": None, "mesh": None, "kernels": "auto"}
    with tempfile.TemporaryDirectory() as folder:
        model = random_model(published_family(alias, Path(folder)), flags | {"layers": layers})
        models = {"off": audex_jax.TTS(_without_kernels(model))}
        if model.placement.backend.kernels:
            models["on"] = audex_jax.TTS(model)
        options = forced(model.family, SECONDS) | GUIDED.get(alias, {})
        sizes = (*SLOTS, FULL_BATCH) if _fits(model, FULL_BATCH, alias in GUIDED) else SLOTS
        with ThreadPoolExecutor() as pool:  # only to compile, which they can do side by side
            list(pool.map(lambda tts: _figures(tts, options, SLOTS), models.values()))
        for tts in models.values():  # the card may have no room for two full batches
            _figures(tts, options, sizes[len(SLOTS) :])
        title = {"model": alias, "layers": len(model.family.config.lm.backbone.layers)}
        return [
            title | {"kernels": choice} | _figures(tts, options, sizes)
            for choice, tts in models.items()
        ]


def _fits(model: Pipeline, slots: int, is_guided: bool) -> bool:
    config = model.runtime.decode_config(model.family.head, SamplerSpec(2 if is_guided else 1))
    state_bytes = size_in_bytes(empty_cache.eval_shape(config, slots, CAPACITY))
    return state_bytes <= STATE_SHARE * spare_bytes(jax.local_devices()[0])


def _without_kernels(model: Pipeline) -> Pipeline:
    """On the same weights, since a card has no room for two sets."""
    backend = replace(model.placement.backend, kernels=frozenset())
    return Pipeline(model.family, model.params, replace(model.placement, backend=backend))


def _figures(tts: audex_jax.TTS, options: dict[str, Any], sizes: Sequence[int]) -> dict[str, float]:
    figures = {}
    for slots in sizes:
        # The engine would prefill equal prompts once, so each has its number.
        texts = [f"{index}. {TEXTS[index % len(TEXTS)]}" for index in range(slots)]
        batch = tts.speak_many(texts, batch_size=slots, seed=list(range(slots)), **options)
        timing = sum((speech.timing for speech in batch), audex_jax.Timing())
        steps = sum(len(speech.rows) for speech in batch)
        seconds = sum(speech.seconds for speech in batch)
        figures[f"ms a step at {slots}"] = 1e3 * timing.decode * slots / steps
        figures[f"RTF at {slots}"] = (timing.total - timing.compile) / seconds
    return figures


if __name__ == "__main__":
    print(json.dumps(compare(sys.argv[1], int(sys.argv[2]) or None)))
