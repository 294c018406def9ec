"""What a run trains, how that joins the model, and how it is stored."""

import zlib
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from audex_jax.checkpoint.storage import ROUTED_EXPERTS
from audex_jax.checkpoint.store import Store, write_store
from audex_jax.errors import CheckpointError, InputError
from audex_jax.files import StrPath, check_format, new_folder, read_json, write_json
from audex_jax.training.recipe import Recipe
from modeling.adapters import Adapted
from modeling.quantized import as_floats
from modeling.weights import MATRIX, Params

FORMAT = 1
FOLDER, MANIFEST = "adapter", "adapter.json"


def initial(params: Params, recipe: Recipe, mesh: Mesh | None) -> Params:
    """The float32 tree to train: all weights, or a `down` and an `up` for each adapted matrix."""
    flat = flatten_dict(params, sep="/")
    if recipe.full:
        return unflatten_dict({path: _expand(value) for path, value in flat.items()}, sep="/")
    if any(isinstance(value, Adapted) for value in flat.values()):
        raise InputError("the model already has an adapter; export it, and train the export")
    matrices = [path for path in flat if path.endswith(MATRIX)]
    for pattern in recipe.targets:
        if not any(fnmatchcase(path, pattern) for path in matrices):
            raise InputError(
                f"no matrix matches the target {pattern!r}; they are like {matrices[-1]}"
            )

    def is_target(path: str) -> bool:
        if recipe.targets:
            return any(fnmatchcase(path, pattern) for pattern in recipe.targets)
        return not ROUTED_EXPERTS.fullmatch(path)

    def factors(path: str) -> dict[str, np.ndarray]:
        *stack, outs, ins = flat[path].shape
        rank = min(recipe.rank, outs, ins)
        rng = np.random.default_rng([recipe.seed, zlib.crc32(path.encode())])
        down = rng.standard_normal((*stack, rank, ins), np.float32) * np.float32(ins**-0.5)
        return {"down": down, "up": np.zeros((*stack, outs, rank), np.float32)}

    return _replicated({path: factors(path) for path in filter(is_target, matrices)}, mesh)


def with_lora(params: Params, factors: Params) -> Params:
    if "down" in factors and not isinstance(factors["down"], dict):
        return Adapted(params, **factors)
    return params | {name: with_lora(params[name], own) for name, own in factors.items()}


def in_dtype(params: Params, dtype: str) -> Params:
    flat = flatten_dict(params, sep="/")
    matrices = {path: value.astype(dtype) for path, value in flat.items() if path.endswith(MATRIX)}
    return unflatten_dict(flat | matrices, sep="/")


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
        return with_lora(params, _replicated(dict(self.store.read()), mesh))


def _replicated(by_path: dict[str, Any], mesh: Mesh | None) -> Params:
    tree = unflatten_dict(by_path, sep="/")
    return jax.device_put(tree, mesh and NamedSharding(mesh, PartitionSpec()))


@jax.jit
def _expand(value: Any) -> jax.Array:
    """Always a new array, since training consumes it."""
    value = jax.device_put(value, jax.memory.Space.Device)
    return jnp.copy(value.merged() if isinstance(value, Adapted) else as_floats(value))
