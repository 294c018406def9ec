"""An adapter in a folder: a training run's LoRA or all its weights, or a LoRA of peft's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from flax.traverse_util import unflatten_dict

from audex_jax.checkpoint.formats import peft_folder
from audex_jax.checkpoint.formats.orbax_params import (
    OrbaxParams,
    TrainingCheckpointParams,
    write_orbax_params,
)
from audex_jax.checkpoint.formats.peft_folder import PeftBase, PeftFolder, write_peft_folder
from audex_jax.checkpoint.network import Network
from audex_jax.checkpoint.saving.adapters import BASE_FINGERPRINT, CHECKPOINTS, FOLDER, RECORD
from audex_jax.checkpoint.saving.base_weights import BaseWeights
from audex_jax.checkpoint.saving.peft_mapping import lora_from_peft, lora_to_peft
from audex_jax.common import hosts
from audex_jax.common.errors import CheckpointError
from audex_jax.common.files import StrPath, check_format, new_folder, write_json
from audex_jax.common.text_files import read_json
from modeling.weights import Params

FORMAT = 1
MANIFEST = "adapter.json"


def save_adapter(out: StrPath, trained: Params, **fields: Any) -> Path:
    """Write a LoRA's factors, or all weights, to a new folder. `fields` go into its manifest."""
    with new_folder(out, is_shared=jax.process_count() > 1) as folder:
        write_orbax_params(folder, trained)
        if hosts.is_leader():
            write_json(folder / MANIFEST, {"format": FORMAT, **fields})
    return Path(out).expanduser()


def save_peft_adapter(out: StrPath, lora: Params, network: Network, base: PeftBase) -> Path:
    """Write a LoRA's factors to a new folder, in PEFT's format."""
    converted = lora_to_peft(lora, network)
    with new_folder(out, is_shared=jax.process_count() > 1) as folder:
        if hosts.is_leader():
            write_peft_folder(folder, converted, base)
    return Path(out).expanduser()


class FullFinetuning:
    """Stored weights that were all trained."""

    def __init__(self, folder: Path, saved: OrbaxParams) -> None:
        self.folder = folder
        self.saved = saved
        self.digest = saved.digest

    def as_base(self, network: Network) -> BaseWeights:
        return BaseWeights.from_saved(network, self.saved, fingerprint=self.digest)


class StoredLora:
    """A stored LoRA, and what it says of the base that it was trained on."""

    def __init__(
        self, folder: Path, stored: OrbaxParams | PeftFolder, fields: Mapping[str, Any]
    ) -> None:
        self.folder = folder
        self.digest = stored.digest
        self._stored = stored
        self._model = fields.get("model") or "another model"
        self._base_adapter = fields.get("base_adapter")
        self._base_fingerprint = fields.get(BASE_FINGERPRINT)

    def open_base_adapter(self, family: str) -> FullFinetuning | None:
        """Open the full fine-tuning that it was trained on, if it was trained on one."""
        if not self._base_adapter:
            return None
        is_there = Path(self._base_adapter).is_dir()
        base = open_adapter(self._base_adapter, family) if is_there else None
        if not isinstance(base, FullFinetuning):
            raise CheckpointError(
                f"{self.folder} was trained on the weights in {self._base_adapter}, "
                "which is missing"
            )
        return base

    def check_base(self, base: BaseWeights, params: Params | None = None) -> None:
        """Raise if it was trained on other weights than `base`, or than `params` from there."""
        if self._base_fingerprint is None:
            return
        fingerprint = base.fingerprint if params is None else base.fingerprint_of(params)
        if fingerprint in (None, self._base_fingerprint):
            return
        raise CheckpointError(
            f"{self.folder} was trained on other weights than this model's, which may be another "
            f"checkpoint or have the LoRA merged already (its base is {self._base_fingerprint}, "
            f"from {self._base_adapter or self._model}, and this is {fingerprint}); "
            "to move it here on purpose, use tts.with_adapter(tts.read_lora(folder))"
        )

    def read(self, network: Network, base: BaseWeights) -> Params:
        """Read the factors onto the host, and raise unless they fit the matrices of `network`."""
        if isinstance(self._stored, PeftFolder):
            return lora_from_peft(self._stored, network, base)
        self._check_fits(self._stored, network.shapes)
        return unflatten_dict(dict(self._stored.read()), sep="/")

    def _check_fits(self, saved: OrbaxParams, shapes: dict[str, tuple[int, ...]]) -> None:
        """Raise unless each pair of factors multiplies to the shape of its matrix."""
        factor_shapes = {path: form.shape for path, form in saved.forms.items()}
        matrices = {path.rpartition("/")[0] for path in factor_shapes}
        for path in matrices:
            down = factor_shapes.get(f"{path}/down")
            up = factor_shapes.get(f"{path}/up")
            if not down or not up or (*up[:-1], down[-1]) != shapes.get(path):
                raise CheckpointError(
                    f"{saved.origin} was trained on {self._model}, and its {path} does not fit"
                )


Adapter = StoredLora | FullFinetuning


def open_adapter(source: StrPath, family: str) -> Adapter:
    """Open a finished run's folder, its `adapter`, one of its checkpoints, or a PEFT adapter."""
    folder = Path(source).expanduser().resolve()
    for candidate in (folder, folder / FOLDER):
        if (candidate / MANIFEST).is_file():
            manifest = _read_manifest(candidate, source, family)
            if manifest.get("kind") == "full":
                return FullFinetuning(folder, OrbaxParams(candidate))
            return StoredLora(folder, OrbaxParams(candidate), manifest)

    if (folder / peft_folder.CONFIG).is_file():
        return open_peft_adapter(folder)

    record_file = folder.parent.parent / RECORD  # if `folder` is RUN/checkpoints/STEP
    if folder.name.isdecimal() and folder.is_dir() and record_file.is_file():
        record = read_json(record_file)
        if record.get("full"):
            return FullFinetuning(folder, TrainingCheckpointParams(folder))
        return StoredLora(folder, TrainingCheckpointParams(folder), record)

    message = f"{source} holds no adapter; has its run finished?"
    entries = (folder / CHECKPOINTS).glob("*")
    steps = sorted(entry.name for entry in entries if entry.name.isdecimal())
    if steps:
        message += " It has " + ", ".join(f"{CHECKPOINTS}/{step}" for step in steps)
    raise CheckpointError(message)


def open_peft_adapter(source: StrPath) -> StoredLora:
    """Open a LoRA in PEFT's format."""
    peft = PeftFolder(Path(source).expanduser().resolve())
    fields = {"model": peft.base_model, BASE_FINGERPRINT: peft.base_fingerprint}
    return StoredLora(peft.folder, peft, fields)


def full_finetuning_of(adapter: Adapter, family: str) -> FullFinetuning | None:
    """The fully trained weights that `adapter` is, or that it was trained on."""
    if isinstance(adapter, FullFinetuning):
        return adapter
    return adapter.open_base_adapter(family)


def _read_manifest(folder: Path, source: StrPath, family: str) -> dict[str, Any]:
    manifest = read_json(folder / MANIFEST)
    check_format(manifest, FORMAT, source, "an adapter")
    if manifest.get("family") != family:
        raise CheckpointError(
            f"{source} was trained for {manifest.get('family')}, not for {family}"
        )
    return manifest
