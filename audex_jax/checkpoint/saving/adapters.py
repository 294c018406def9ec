"""A training run's result, a LoRA or all weights: how it is stored, and how it joins a model."""

import zlib
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from audex_jax.checkpoint.formats.orbax_params import (
    OrbaxParams,
    TrainingCheckpointParams,
    write_orbax_params,
)
from audex_jax.common import hosts
from audex_jax.common.errors import CheckpointError, InputError
from audex_jax.common.files import StrPath, check_format, new_folder, write_json
from audex_jax.common.text_files import read_json
from audex_jax.options.bounds import Number
from modeling.adapters import Adapted
from modeling.weights import MATRIX, ROUTED_EXPERTS, Params

FORMAT = 1
MANIFEST = "adapter.json"
# What a training run's folder holds.
FOLDER = "adapter"
RECORD = "training.json"
CHECKPOINTS = "checkpoints"

RANK = Number(int, 1, 1024)


def new_lora(params: Params, rank: int, targets: Sequence[str], seed: int) -> Params:
    """A `down` and an `up` for each matrix that is a target. `up` is zero, so nothing changes."""
    flat = flatten_dict(params, sep="/")
    matrices = [path for path in flat if path.endswith(MATRIX)]
    factors = {
        path: _initial_factors(path, flat[path].shape, rank, seed)
        for path in _select_targets(matrices, targets)
    }
    return unflatten_dict(factors, sep="/")


def _select_targets(matrices: Sequence[str], targets: Sequence[str]) -> list[str]:
    """The matrices that match a pattern in `targets`, or by default all but the routed experts."""
    if not targets:
        return [path for path in matrices if not ROUTED_EXPERTS.fullmatch(path)]
    for pattern in targets:
        if not any(fnmatchcase(path, pattern) for path in matrices):
            raise InputError(
                f"no matrix matches the target {pattern!r}; they are like {matrices[-1]}"
            )
    return [path for path in matrices if any(fnmatchcase(path, pattern) for pattern in targets)]


def _initial_factors(
    path: str, shape: tuple[int, ...], rank: int, seed: int
) -> dict[str, np.ndarray]:
    *stack, outputs, inputs = shape
    rank = min(rank, outputs, inputs)
    # Seeding by path keeps a matrix's draw the same whichever others are targets.
    rng = np.random.default_rng([seed, zlib.crc32(path.encode())])
    down = rng.standard_normal((*stack, rank, inputs), np.float32) * np.float32(inputs**-0.5)
    return {"down": down, "up": np.zeros((*stack, outputs, rank), np.float32)}


def apply_lora(params: Params, lora: Params) -> Params:
    """`params`, which are `tts.params` or its `lm`, with `lora` in its matrices.

    It is a pure function, and copies no weight. A matrix that had a LoRA gets the new one instead.
    """
    # An MLP has a submodule named `down` too, but that is a dict.
    is_one_matrix = "down" in lora and not isinstance(lora["down"], dict)
    if is_one_matrix:
        return Adapted(_base_of(params), **lora)
    if "lm" in params:
        return params | {"lm": apply_lora(params["lm"], lora)}
    return params | {name: apply_lora(params[name], subtree) for name, subtree in lora.items()}


def lora_in(params: Params) -> Params:
    """The factors of the LoRA that `params` has. The tree is empty if it has none."""
    factors = {
        path: {"down": matrix.down, "up": matrix.up}
        for path, matrix in _adapted_matrices(params).items()
    }
    return unflatten_dict(factors, sep="/")


def without_lora(params: Params) -> Params:
    """`params` with each adapted matrix replaced by its base."""
    flat = flatten_dict(params, sep="/")
    return unflatten_dict({path: _base_of(value) for path, value in flat.items()}, sep="/")


def rank_in(params: Params) -> int:
    """The rank of the LoRA that `params` has, or 0."""
    ranks = [matrix.down.shape[-2] for matrix in _adapted_matrices(params).values()]
    return max(ranks, default=0)


def replicated(tree: Params, mesh: Mesh | None) -> Params:
    """Put all of `tree` on each device of `mesh`, or without one on the default device."""
    sharding = NamedSharding(mesh, PartitionSpec()) if mesh else None
    return jax.device_put(tree, sharding)


def _adapted_matrices(params: Params) -> dict[str, Adapted]:
    flat = flatten_dict(params, sep="/")
    return {path: value for path, value in flat.items() if isinstance(value, Adapted)}


def _base_of(value: Any) -> Any:
    return value.base if isinstance(value, Adapted) else value


def save_adapter(out: StrPath, trained: Params, **fields: Any) -> Path:
    """Write a LoRA's factors, or all weights, to a new folder. `fields` go into its manifest."""
    with new_folder(out, is_shared=jax.process_count() > 1) as folder:
        write_orbax_params(folder, trained)
        if hosts.is_leader():
            write_json(folder / MANIFEST, {"format": FORMAT, **fields})
    return Path(out).expanduser()


class Adapter:
    """A stored LoRA, or stored weights that were all trained.

    `source` is a finished run's folder, the folder `adapter` in it, or one of its checkpoints.
    """

    def __init__(self, source: StrPath, family: str) -> None:
        self.folder = Path(source).expanduser().resolve()
        contents = _open_adapter(self.folder, source, family)
        self.saved = contents.params
        self.is_full = contents.is_full
        self.digest = contents.params.digest
        self._model = contents.fields.get("model", "another model")

        # The fully trained weights that this is, or that it was trained on.
        self.weights: Adapter | None = None
        base = contents.fields.get("base_adapter")
        if self.is_full:
            self.weights = self
        elif base:
            if not Path(base).is_dir():
                raise CheckpointError(
                    f"{source} was trained on the weights in {base}, which is missing"
                )
            self.weights = Adapter(base, family)

    def check_fits(self, shapes: dict[str, tuple[int, ...]]) -> None:
        """Raise unless each pair of factors multiplies to the shape of its matrix."""
        factor_shapes = {path: form.shape for path, form in self.saved.forms.items()}
        matrices = {path.rpartition("/")[0] for path in factor_shapes}
        for path in matrices:
            down = factor_shapes.get(f"{path}/down")
            up = factor_shapes.get(f"{path}/up")
            if not down or not up or (*up[:-1], down[-1]) != shapes.get(path):
                raise CheckpointError(
                    f"{self.saved.origin} was trained on {self._model}, and its {path} does not fit"
                )

    def lora(self) -> Params:
        """Read the factors onto the host."""
        return unflatten_dict(dict(self.saved.read()), sep="/")


class _AdapterContents(NamedTuple):
    params: OrbaxParams
    is_full: bool
    fields: dict[str, Any]  # the JSON of the adapter's manifest, or of the run's record


def _open_adapter(folder: Path, source: StrPath, family: str) -> _AdapterContents:
    """Find the parameters in `folder`, which errors call `source`."""
    for candidate in (folder, folder / FOLDER):
        if (candidate / MANIFEST).is_file():
            manifest = _read_manifest(candidate, source, family)
            is_full = manifest.get("kind") == "full"
            return _AdapterContents(OrbaxParams(candidate), is_full, manifest)

    record_file = folder.parent.parent / RECORD  # if `folder` is RUN/checkpoints/STEP
    if folder.name.isdecimal() and folder.is_dir() and record_file.is_file():
        record = read_json(record_file)
        is_full = bool(record.get("full"))
        return _AdapterContents(TrainingCheckpointParams(folder), is_full, record)

    message = f"{source} holds no adapter; has its run finished?"
    entries = (folder / CHECKPOINTS).glob("*")
    steps = sorted(entry.name for entry in entries if entry.name.isdecimal())
    if steps:
        message += " It has " + ", ".join(f"{CHECKPOINTS}/{step}" for step in steps)
    raise CheckpointError(message)


def _read_manifest(folder: Path, source: StrPath, family: str) -> dict[str, Any]:
    manifest = read_json(folder / MANIFEST)
    check_format(manifest, FORMAT, source, "an adapter")
    if manifest.get("family") != family:
        raise CheckpointError(
            f"{source} was trained for {manifest.get('family')}, not for {family}"
        )
    return manifest
