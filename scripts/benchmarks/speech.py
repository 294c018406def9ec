"""A whole speech model: its steps, its first audio, its codec and its memory."""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import jax

import audex_jax
from audex_jax.api.loading import load_pipeline, open_model
from audex_jax.backend.devices import claim_gpu_share, make_mesh
from audex_jax.backend.memory import spare_bytes
from audex_jax.checkpoint.loading.footprints import footprint
from audex_jax.checkpoint.loading.weight_form import WeightForm
from audex_jax.families.base import Family, Parts
from audex_jax.synthesis.pipeline import Pipeline
from eval.sets import select
from scripts.benchmarks.floors import step_bytes
from scripts.benchmarks.machine import peak_bytes
from scripts.benchmarks.published import (
    TOKENIZERS,
    RandomTensors,
    published_family,
    with_num_layers,
)

TEXTS = [sentence.text for sentence in select("en-24").sentences]
USABLE = {"cpu": 0.4, "gpu": 0.9}  # the share of spare memory that the weights may take


def measure(name: str, flags: dict[str, Any]) -> dict[str, Any]:
    claim_gpu_share()
    with tempfile.TemporaryDirectory() as folder:
        if name in TOKENIZERS and not flags["real"]:
            family = published_family(name, Path(folder))
            tts = audex_jax.TTS(pipeline := random_model(family, flags))
            kept, num_layers = (len(own.config.lm.backbone.layers) for own in (tts, family))
            layers = f"{kept} of {num_layers}, random"
            family = pipeline.family
        else:
            passed = ("dtype", "quantize", "mesh", "kernels")
            tts = audex_jax.load(name, **{key: flags[key] for key in passed})
            layers = f"{len(tts.config.lm.backbone.layers)}, real"
            family = open_model(name, None, Parts()).family
        print(f"{name}: {tts.backend}", flush=True)
        options = forced(family, flags["seconds"])
        return {"model": name, "layers": layers, **_figures(tts, family, options, flags["repeats"])}


def random_model(family: Family[Any], flags: dict[str, Any]) -> Pipeline:
    storage = WeightForm(flags["dtype"], flags["quantize"], make_mesh(flags["mesh"]))
    device, num_layers = jax.local_devices()[0], len(family.config.lm.backbone.layers)
    first, whole = (
        footprint(with_num_layers(family, n).network("lm"), storage).device for n in (1, num_layers)
    )
    room = spare_bytes(device) * USABLE.get(device.platform, 0.9)
    fitting = (
        num_layers
        if whole <= room
        else int(1 + (num_layers - 1) * max(room - first, 0) / (whole - first))
    )
    family = with_num_layers(family, flags["layers"] or fitting)
    lm, codec = family.network("lm"), family.network("codec")
    networks = (lm, RandomTensors(lm)), (codec, RandomTensors(codec))
    return load_pipeline(family, *networks, storage, flags["kernels"])


def forced(family: Family[Any], seconds: float) -> dict[str, Any]:
    """Options under which even random weights give about so many seconds of frames."""
    codec = family.config.codec
    frames = seconds * codec.sample_rate / codec.hop
    steps, options = frames / family.frames_per_step, {}
    if family.name == "higgs":
        steps += codec.codebooks - 1
    if family.name in ("audex", "outetts"):
        books = [family.codes] if family.name == "audex" else family.codes  # type: ignore[attr-defined]
        steps *= len(books)
        options = {"allowed_token_min": books[0][0], "allowed_token_max": books[-1][-1]}
    return options | {"min_steps": round(steps), "max_steps": round(steps), "split": False}


def _figures(
    tts: audex_jax.TTS, family: Family[Any], options: dict[str, Any], repeats: int
) -> dict[str, float]:
    def first_audio(text: str) -> float:
        start = time.perf_counter()
        with tts.stream(text, **options) as stream:
            next(stream)
            return time.perf_counter() - start

    def median(figure: Any) -> float:
        return statistics.median(map(figure, speeches))

    compiling = tts.speak(TEXTS[0], **options).timing.compile
    speeches = [tts.speak(text, **options) for text in TEXTS[1 : 1 + repeats]]
    waits = [first_audio(text) for text in TEXTS[: 1 + repeats]][1:]
    batch = tts.speak_many(TEXTS[:8], batch_size=8, **options)  # its timing leaves compiling out
    timing = sum((speech.timing for speech in batch), audex_jax.Timing())
    rate = median(lambda speech: len(speech.rows) / speech.timing.decode)
    return {
        "steps/s": rate,
        "RTF": median(lambda speech: speech.rtf),
        "first audio, s": statistics.median(waits),
        "prefill, s": median(lambda speech: speech.timing.prefill),
        "codec RTF": median(lambda speech: speech.timing.codec / speech.seconds),
        "steps/s at 8": sum(len(speech.rows) for speech in batch) / timing.decode,
        "RTF at 8": (timing.total - timing.compile) / sum(speech.seconds for speech in batch),
        "compile, s": compiling,
        "peak, GB": peak_bytes() / 1e9,
        "bandwidth": rate * step_bytes(family, tts.params["lm"], 1),
    }
