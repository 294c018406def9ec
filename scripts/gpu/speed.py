"""One model at its published sizes, with the kernels and without. It prints its rows as JSON."""

import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import audex_jax
from audex_jax.backend.devices import claim_gpu_share
from audex_jax.synthesis.pipeline import Pipeline
from scripts.benchmarks.published import published_family
from scripts.benchmarks.speech import TEXTS, forced, random_model

SLOTS, SECONDS = (1, 16), 2.0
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
        with ThreadPoolExecutor() as pool:  # only to compile, which they can do side by side
            list(pool.map(lambda own: _figures(own, options), models.values()))
        title = {"model": alias, "layers": len(model.family.config.lm.backbone.layers)}
        return [title | {"kernels": key} | _figures(own, options) for key, own in models.items()]


def _without_kernels(model: Pipeline) -> Pipeline:
    """On the same weights, since a card has no room for two sets."""
    backend = replace(model.placement.backend, kernels=frozenset())
    return Pipeline(model.family, model.params, replace(model.placement, backend=backend))


def _figures(tts: audex_jax.TTS, options: dict[str, Any]) -> dict[str, float]:
    figures = {}
    for slots in SLOTS:
        batch = tts.speak_many(TEXTS[:slots], batch_size=slots, **options)
        timing = sum((speech.timing for speech in batch), audex_jax.Timing())
        steps, seconds = sum(len(own.rows) for own in batch), sum(own.seconds for own in batch)
        figures[f"ms a step at {slots}"] = 1e3 * timing.decode * slots / steps
        figures[f"RTF at {slots}"] = (timing.total - timing.compile) / seconds
    return figures


if __name__ == "__main__":
    print(json.dumps(compare(sys.argv[1], int(sys.argv[2]) or None)))
