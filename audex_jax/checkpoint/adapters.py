"""A training run's result, a LoRA or all weights: how it is stored, and how it joins a model."""

from pathlib import Path
from typing import Any

import jax
from flax.traverse_util import unflatten_dict
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from audex_jax.checkpoint.store import Store, write_store
from audex_jax.common.errors import CheckpointError
from audex_jax.common.files import StrPath, check_format, new_folder, write_json
from audex_jax.common.text_files import read_json
from modeling.adapters import Adapted
from modeling.weights import Params

FORMAT = 1
FOLDER, MANIFEST = "adapter", "adapter.json"


def with_lora(params: Params, factors: Params) -> Params:
    if "down" in factors and not isinstance(factors["down"], dict):
        return Adapted(params, **factors)
    return params | {name: with_lora(params[name], own) for name, own in factors.items()}


def save_adapter(run: Path, trained: Params, is_full: bool, family: str, model: str) -> None:
    with new_folder(run / FOLDER) as folder:
        write_store(folder, trained)
        fields = {"kind": "full" if is_full else "lora", "family": family, "model": model}
        write_json(folder / MANIFEST, {"format": FORMAT, **fields})


class Adapter:
    """A finished run's folder, or the folder `adapter` in it."""

    def __init__(self, source: StrPath, family: str) -> None:
        top = Path(source).expanduser()
        if not (folder := next((f for f in (top, top / FOLDER) if (f / MANIFEST).is_file()), None)):
            raise CheckpointError(f"{source} holds no adapter; has its run finished?")
        check_format(fields := read_json(folder / MANIFEST), FORMAT, source, "an adapter")
        if fields.get("family") != family:
            raise CheckpointError(
                f"{source} was trained for {fields.get('family')}, not for {family}"
            )
        self.is_full, self.store = fields.get("kind") == "full", Store(folder)
        self._model = fields.get("model")

    def check_fits(self, shapes: dict[str, tuple[int, ...]]) -> None:
        stored = {path: form.shape for path, form in self.store.forms.items()}
        for path in {name.rpartition("/")[0] for name in stored}:
            down, up = stored.get(f"{path}/down"), stored.get(f"{path}/up")
            if not (down and up) or (*up[:-1], down[-1]) != shapes.get(path):
                raise CheckpointError(
                    f"{self.store.origin} was trained on {self._model}, and its {path} does not fit"
                )

    def applied(self, params: Params, mesh: Mesh | None) -> Params:
        return with_lora(params, replicated(dict(self.store.read()), mesh))


def replicated(by_path: dict[str, Any], mesh: Mesh | None) -> Params:
    tree = unflatten_dict(by_path, sep="/")
    return jax.device_put(tree, mesh and NamedSharding(mesh, PartitionSpec()))
