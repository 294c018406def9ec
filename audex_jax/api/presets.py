"""Making sure that a preset is spoken with the weights of the cell that it came from."""

from collections.abc import Mapping
from typing import Any

from audex_jax.api.adapting import with_adapter
from audex_jax.checkpoint.saving.adapters import lora_in
from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath
from audex_jax.options.presets import Preset, read_preset
from audex_jax.options.schema import Options
from audex_jax.synthesis.pipeline import Pipeline


def for_preset(pipeline: Pipeline, path: StrPath | None) -> Pipeline:
    """Return `pipeline`, or one with the adapter of the preset at `path` if that is another."""
    if path is None:
        return pipeline
    preset = read_preset(path)
    if not _has_adapter_of(pipeline, preset):
        without_adapter = with_adapter(pipeline, None)
        pipeline = with_adapter(without_adapter, preset.adapter or None)
    _validate_weights(pipeline, preset)
    return pipeline


def apply_preset(pipeline: Pipeline, arguments: Mapping[str, Any]) -> Options:
    """Return `arguments` with their preset spelt out, or raise if it is for other weights."""
    if arguments.get("preset") is None:
        return dict(arguments)
    preset = read_preset(arguments["preset"])
    _validate_weights(pipeline, preset)
    return preset.under(arguments)


def _has_adapter_of(pipeline: Pipeline, preset: Preset) -> bool:
    origin = pipeline.origin
    if preset.adapter is None:  # any will do
        return True
    if preset.adapter is False:
        return not (origin.base_adapter or lora_in(pipeline.params["lm"]))
    digest = origin.adapter.digest if origin.adapter else None
    return digest == preset.adapter_digest


def _validate_weights(pipeline: Pipeline, preset: Preset) -> None:
    if not _has_adapter_of(pipeline, preset):
        adapter = pipeline.origin.adapter
        if adapter and str(adapter.folder) == preset.adapter:
            raise InputError(f"{preset.adapter} no longer holds the preset's adapter")
        raise InputError(
            "the preset's cell spoke with another adapter; "
            f"use tts.with_adapter({preset.adapter or None!r})"
        )
    if preset.weights and preset.weights not in pipeline.fingerprints():
        raise InputError(
            "the preset's cell spoke with other weights than this model's; "
            "use the model that the sweep was given for that cell"
        )
