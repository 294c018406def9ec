"""Writing a loaded model to a folder: as an adapter, as a conversion, or as it was published."""

import logging
from collections.abc import Sequence
from pathlib import Path

from flax.traverse_util import flatten_dict

from audex_jax.api.identity import base_fingerprint
from audex_jax.checkpoint.formats.peft_folder import PeftBase
from audex_jax.checkpoint.saving import adapters, stored_adapter
from audex_jax.checkpoint.saving.conversion import write_conversion
from audex_jax.checkpoint.saving.export import DTYPES, Exporter
from audex_jax.common.caching import size_in_bytes
from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath, check_new_folder
from audex_jax.common.hosts import spans_hosts
from audex_jax.synthesis.pipeline import Pipeline
from modeling.adapters import folded
from modeling.weights import Params

log = logging.getLogger(__name__)

ADAPTER_FORMATS = ("orbax", "peft")


def save_adapter(pipeline: Pipeline, folder: StrPath, full: bool, format: str) -> Path:
    """Write the LoRA, or with `full` all the language model's weights, as a training run would."""
    if format not in ADAPTER_FORMATS:
        raise InputError(f"an adapter's format should be orbax or peft, not {format!r:.40}")
    family = pipeline.family
    folder = check_new_folder(folder, outside=family.repository.folder)
    lm = pipeline.params["lm"]
    if format == "peft":
        return _save_peft_adapter(pipeline, folder, full)
    fields = {"kind": "full" if full else "lora", "family": family.name, "model": pipeline.name}
    if full:
        return stored_adapter.save_adapter(folder, _folded(lm), **fields)

    lora = _require_lora(lm)
    if pipeline.origin.base_adapter:
        fields["base_adapter"] = str(pipeline.origin.base_adapter)
    if fingerprint := base_fingerprint(pipeline):
        fields[adapters.BASE_FINGERPRINT] = fingerprint
    return stored_adapter.save_adapter(folder, lora, **fields)


def _save_peft_adapter(pipeline: Pipeline, folder: Path, full: bool) -> Path:
    fingerprint = base_fingerprint(pipeline)
    origin = pipeline.origin
    if full or origin.base_adapter or fingerprint != origin.base.fingerprint:
        raise InputError(
            "PEFT's format holds only a LoRA, and would leave out the other changes to "
            f"{pipeline.name}; export the model merged"
        )
    lora = _require_lora(pipeline.params["lm"])
    family = pipeline.family
    base = PeftBase(pipeline.name, family.repository.revision, fingerprint)
    return stored_adapter.save_peft_adapter(folder, lora, family.network("lm"), base)


def _require_lora(lm: Params) -> Params:
    lora = adapters.lora_in(lm)
    if not lora:
        raise InputError("this model has no LoRA; with_adapter gives it one")
    return lora


def _folded(lm: Params) -> Params:
    """Merge any LoRA into the weights, and say so if that has made them larger."""
    merged = folded(lm)
    added_bytes = size_in_bytes(merged) - size_in_bytes(adapters.without_lora(lm))
    if added_bytes > 0:
        log.warning(
            "Some matrices are saved in a wider type, since theirs would round the LoRA away. "
            "That adds %.1f MB, which saving the LoRA apart from the model would not.",
            added_bytes / 1e6,
        )
    return merged


def convert(pipeline: Pipeline, folder: StrPath) -> Path:
    """Write the language model as it is held, with the files that `load` needs beside it."""
    _validate_writable(pipeline)
    family = pipeline.family
    origin = pipeline.origin
    mesh = pipeline.placement.mesh
    lm = pipeline.params["lm"]
    return write_conversion(
        folder,
        family.repository,
        None if origin.checkpoint.saved else family.network("lm"),
        _folded(lm),
        origin.parts.codec,
        origin.parts.experts,
        dict(mesh.shape) if mesh else None,
        fingerprint=origin.base.fingerprint_of(lm),
    )


def export(pipeline: Pipeline, folder: StrPath, dtype: str) -> Path:
    """Write the language model into a copy of its published files."""
    if dtype not in DTYPES:
        raise InputError(
            f"an export's dtype should be auto (as published) or float32, not {dtype!r:.40}"
        )
    exporter = _exporter_for(pipeline, folder)
    exporter.check_changes()
    return exporter.write(folder, dtype)


def check_export(
    pipeline: Pipeline, folder: StrPath, full: bool, targets: Sequence[str] | None
) -> None:
    """Raise an `InputError` if `export` would refuse `folder` or this model.

    With `full` or `targets`, it is the model after a training run with those settings.
    """
    exporter = _exporter_for(pipeline, folder)
    lm = pipeline.params["lm"]
    if full:
        exporter.check_can_train(flatten_dict(lm, sep="/"))
    elif targets is not None:
        # A run goes on training the LoRA that the model has, and `targets` add to it.
        paths = list(adapters.adapted_matrices(lm))
        if targets or not paths:
            paths += adapters.select_targets(lm, targets)
        exporter.check_can_train(paths)
    else:
        exporter.check_changes()


def _exporter_for(pipeline: Pipeline, folder: StrPath) -> Exporter:
    if pipeline.origin.checkpoint.saved:
        raise InputError(
            f"{pipeline.name} is converted; to export, load its source with the adapter"
        )
    repository = pipeline.family.repository
    check_new_folder(folder, outside=repository.folder)
    _validate_writable(pipeline)
    return Exporter(repository, pipeline.origin.base, pipeline.params["lm"])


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
