"""Writing a loaded model to a folder: as an adapter, as a conversion, or as it was published."""

from pathlib import Path

from audex_jax.checkpoint.saving import adapters
from audex_jax.checkpoint.saving.conversion import write_conversion
from audex_jax.checkpoint.saving.export import export as write_export
from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath, check_new_folder
from audex_jax.common.hosts import spans_hosts
from audex_jax.synthesis.pipeline import Pipeline
from modeling.adapters import folded


def save_adapter(pipeline: Pipeline, folder: StrPath, full: bool) -> Path:
    """Write the LoRA, or with `full` all the language model's weights, as a training run would."""
    lm = pipeline.params["lm"]
    params = folded(lm) if full else adapters.lora_in(lm)
    if not params:
        raise InputError("this model has no LoRA; with_adapter gives it one")
    family = pipeline.family
    fields = {"kind": "full" if full else "lora", "family": family.name, "model": pipeline.name}
    if pipeline.origin.base_adapter and not full:
        fields["base_adapter"] = str(pipeline.origin.base_adapter)
    folder = check_new_folder(folder, outside=family.repository.folder)
    return adapters.save_adapter(folder, params, **fields)


def convert(pipeline: Pipeline, folder: StrPath) -> Path:
    """Write the language model as it is held, with the files that `load` needs beside it."""
    _validate_writable(pipeline)
    family = pipeline.family
    origin = pipeline.origin
    mesh = pipeline.placement.mesh
    return write_conversion(
        folder,
        family.repository,
        None if origin.converted_weights else family.network("lm"),
        folded(pipeline.params["lm"]),
        origin.parts.codec,
        origin.parts.experts,
        dict(mesh.shape) if mesh else None,
    )


def export(pipeline: Pipeline, folder: StrPath, dtype: str) -> Path:
    """Write the language model into a copy of its published files."""
    check_export(pipeline, folder)
    family = pipeline.family
    return write_export(
        folder, family.repository, family.network("lm"), pipeline.params["lm"], dtype
    )


def check_export(pipeline: Pipeline, folder: StrPath) -> None:
    """Raise an `InputError` if `export` would refuse `folder` or this model."""
    if pipeline.origin.converted_weights:
        raise InputError(
            f"{pipeline.name} is converted; to export, load its source with the adapter"
        )
    check_new_folder(folder, outside=pipeline.family.repository.folder)
    _validate_writable(pipeline)


def _validate_writable(pipeline: Pipeline) -> None:
    """Refuse a model that the checkpoint's config and codec files, which are copied, do not fit."""
    if spans_hosts(pipeline.placement.mesh):
        raise InputError("a model that spans hosts cannot be written; load it in one process")
    if pipeline.config_with_published_context != pipeline.origin.published_config:
        changed = "config"
    elif not pipeline.family.network("codec").holds(pipeline.params["codec"]):
        changed = "codec"
    else:
        return
    raise InputError(
        f"the {changed} was changed, and only the language model's weights can be written; "
        f"write those from a model with the original {changed}"
    )
