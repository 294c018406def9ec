"""A whole speech model: its steps, its first audio, its codec and its memory."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import jax

import audex_jax
from audex_jax.api.loading import load_pipeline
from audex_jax.api.opening import open_model
from audex_jax.backend.devices import claim_gpu_share, make_mesh
from audex_jax.backend.memory import spare_bytes
from audex_jax.checkpoint.loading.footprints import footprint
from audex_jax.checkpoint.loading.weight_form import WeightForm
from audex_jax.families.base import Family, Parts
from audex_jax.synthesis.pipeline import Pipeline
from scripts.benchmarks.floors import step_bytes
from scripts.benchmarks.machine import peak_bytes
from scripts.benchmarks.published import ALIASES, RandomTensors, published_family, with_num_layers
from scripts.benchmarks.stopwatch import TEXTS, median_first_audio, time_batch

# The share of the spare memory that random weights may take.
CPU_WEIGHT_SHARE = 0.4
ACCELERATOR_WEIGHT_SHARE = 0.9


@dataclass(frozen=True)
class ModelSettings:
    """How to build the model that is measured."""

    real: bool = False  # an alias takes its published weights, and not random ones
    layers: int | None = None  # of a backbone with random weights; None is all that fit
    dtype: str = "bfloat16"
    quantize: str | None = None
    mesh: dict[str, int] | None = None
    kernels: str = "auto"


def measure(
    name: str, settings: ModelSettings, seconds: float, repeats: int, bandwidth: float
) -> dict[str, Any]:
    """One model's row of the table.

    Each request is `seconds` of audio, and the device's memory reads `bandwidth` bytes a second.
    """
    claim_gpu_share()
    with tempfile.TemporaryDirectory() as folder:
        if name in ALIASES and not settings.real:
            whole_family = published_family(name, Path(folder))
            pipeline = load_random_model(whole_family, settings)
            tts = audex_jax.TTS(pipeline)
            family = pipeline.family
            layers = f"{count_layers(family)} of {count_layers(whole_family)}, random"
        else:
            tts = audex_jax.load(
                name,
                dtype=settings.dtype,
                quantize=settings.quantize,
                mesh=settings.mesh,
                kernels=settings.kernels,
            )
            family = open_model(name, None, Parts()).family
            layers = f"{count_layers(family)}, real"
        print(f"{name}: {tts.backend}", flush=True)
        metrics = _measure_speed(tts, forced(family, seconds), repeats)
        bytes_per_step = step_bytes(family, tts.params["lm"], tokens=1, codes_only=True)
        read_rate = metrics["steps/s"] * bytes_per_step
    return {
        "model": name,
        "layers": layers,
        **metrics,
        "peak, GB": peak_bytes() / 1e9,
        "bandwidth": f"{read_rate / bandwidth:.0%}",
    }


def count_layers(family: Family[Any]) -> int:
    return len(family.config.lm.backbone.layers)


def load_random_model(family: Family[Any], settings: ModelSettings) -> Pipeline:
    """The family with random weights, and with as many layers as are asked for or fit."""
    weight_form = WeightForm(settings.dtype, settings.quantize, make_mesh(settings.mesh))
    family = with_num_layers(family, settings.layers or _layers_that_fit(family, weight_form))
    lm = family.network("lm")
    codec = family.network("codec")
    networks = (lm, RandomTensors(lm)), (codec, RandomTensors(codec))
    return load_pipeline(family, *networks, weight_form, settings.kernels)


def _layers_that_fit(family: Family[Any], weight_form: WeightForm) -> int:
    """How many of the backbone's layers the device has room for, and at least one."""
    device = jax.local_devices()[0]
    share = CPU_WEIGHT_SHARE if device.platform == "cpu" else ACCELERATOR_WEIGHT_SHARE
    room = share * spare_bytes(device)
    num_layers = count_layers(family)
    whole_bytes = footprint(family.network("lm"), weight_form).device
    if whole_bytes <= room:
        return num_layers
    one_layer_bytes = footprint(with_num_layers(family, 1).network("lm"), weight_form).device
    share_of_rest = max(room - one_layer_bytes, 0) / (whole_bytes - one_layer_bytes)
    return int(1 + (num_layers - 1) * share_of_rest)


def forced(family: Family[Any], seconds: float) -> dict[str, Any]:
    """Options under which even random weights give about so many seconds of frames."""
    codec = family.config.codec
    frames = seconds * codec.sample_rate / codec.hop
    steps = frames / family.frames_per_step
    options = {}
    if family.name == "higgs":  # its delay pattern
        steps += codec.codebooks - 1
    if family.name in ("audex", "outetts"):  # each code is a token among the text's
        codebooks = [family.codes] if family.name == "audex" else family.codes  # type: ignore[attr-defined]
        steps *= len(codebooks)
        options = {"allowed_token_min": codebooks[0][0], "allowed_token_max": codebooks[-1][-1]}
    return options | {"min_steps": round(steps), "max_steps": round(steps), "split": False}


def _measure_speed(tts: audex_jax.TTS, options: dict[str, Any], repeats: int) -> dict[str, float]:
    """The timed columns of the table, by their titles."""
    compile_seconds = tts.speak(TEXTS[0], **options).timing.compile
    speeches = [tts.speak(text, **options) for text in TEXTS[1 : 1 + repeats]]
    first_audio = median_first_audio(tts, TEXTS[: 1 + repeats], **options)
    batch = time_batch(tts, TEXTS[:8], **options)
    return {
        "steps/s": median(len(speech.rows) / speech.timing.decode for speech in speeches),
        "RTF": median(speech.rtf for speech in speeches),
        "first audio, s": first_audio,
        "prefill, s": median(speech.timing.prefill for speech in speeches),
        "codec RTF": median(speech.timing.codec / speech.seconds for speech in speeches),
        "steps/s at 8": batch.steps_per_second,
        "RTF at 8": batch.rtf,
        "compile, s": compile_seconds,
    }
