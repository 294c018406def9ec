"""A training run's result, a LoRA or all weights: how it is stored, and how it joins a model."""

import zlib
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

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
from audex_jax.options.schema import Number
from modeling.adapters import Adapted
from modeling.weights import MATRIX, ROUTED_EXPERTS, Params

FORMAT = 1
FOLDER, MANIFEST = "adapter", "adapter.json"
RECORD, CHECKPOINTS = "training.json", "checkpoints"
RANK = Number(int, 1, 1024)


def new_lora(params: Params, rank: int, targets: Sequence[str], seed: int) -> Params:
    """A `down` and an `up` for each matrix that is a target. `up` is zero, so nothing changes."""
    flat = flatten_dict(params, sep="/")
    matrices = [path for path in flat if path.endswith(MATRIX)]
    for pattern in targets:
        if not any(fnmatchcase(path, pattern) for path in matrices):
            raise InputError(
                f"no matrix matches the target {pattern!r}; they are like {matrices[-1]}"
            )

    def is_target(path: str) -> bool:
        if targets:
            return any(fnmatchcase(path, pattern) for pattern in targets)
        return not ROUTED_EXPERTS.fullmatch(path)

    def factors(path: str) -> dict[str, np.ndarray]:
        *stack, outs, ins = flat[path].shape
        size, rng = min(rank, outs, ins), np.random.default_rng([seed, zlib.crc32(path.encode())])
        down = rng.standard_normal((*stack, size, ins), np.float32) * np.float32(ins**-0.5)
        return {"down": down, "up": np.zeros((*stack, outs, size), np.float32)}

    return unflatten_dict({path: factors(path) for path in filter(is_target, matrices)}, sep="/")


def apply_lora(params: Params, lora: Params) -> Params:
    """`params`, which are `tts.params` or its `lm`, with `lora` in its matrices.

    It is a pure function, and copies no weight. A matrix that had a LoRA gets the new one instead.
    """
    if "down" in lora and not isinstance(lora["down"], dict):
        return Adapted(params.base if isinstance(params, Adapted) else params, **lora)
    if "lm" in params:
        return params | {"lm": apply_lora(params["lm"], lora)}
    return params | {name: apply_lora(params[name], own) for name, own in lora.items()}


def lora_in(params: Params) -> Params:
    flat = flatten_dict(params, sep="/").items()
    factors = {p: {"down": own.down, "up": own.up} for p, own in flat if isinstance(own, Adapted)}
    return unflatten_dict(factors, sep="/")


def without_lora(params: Params) -> Params:
    flat = flatten_dict(params, sep="/").items()
    return unflatten_dict({p: o.base if isinstance(o, Adapted) else o for p, o in flat}, sep="/")


def rank_in(params: Params) -> int:
    adapted = (own for own in flatten_dict(params).values() if isinstance(own, Adapted))
    return max((own.down.shape[-2] for own in adapted), default=0)


def save_adapter(out: StrPath, trained: Params, **fields: Any) -> Path:
    with new_folder(out, is_shared=jax.process_count() > 1) as folder:
        write_orbax_params(folder, trained)
        if hosts.is_leader():
            write_json(folder / MANIFEST, {"format": FORMAT, **fields})
    return Path(out).expanduser()


class Adapter:
    """A finished run's folder, the folder `adapter` in it, or one of its checkpoints."""

    def __init__(self, source: StrPath, family: str) -> None:
        self.folder = top = Path(source).expanduser().resolve()
        if folder := next((f for f in (top, top / FOLDER) if (f / MANIFEST).is_file()), None):
            check_format(fields := read_json(folder / MANIFEST), FORMAT, source, "an adapter")
            if fields.get("family") != family:
                raise CheckpointError(
                    f"{source} was trained for {fields.get('family')}, not for {family}"
                )
            self.is_full, self.store = fields.get("kind") == "full", OrbaxParams(folder)
        elif top.name.isdecimal() and top.is_dir() and (top.parent.parent / RECORD).is_file():
            fields = read_json(top.parent.parent / RECORD)
            self.is_full, self.store = bool(fields.get("full")), TrainingCheckpointParams(top)
        else:
            kept = sorted(own.name for own in (top / CHECKPOINTS).glob("*") if own.name.isdecimal())
            hint = f" It has {', '.join(f'{CHECKPOINTS}/{step}' for step in kept)}" * bool(kept)
            raise CheckpointError(f"{source} holds no adapter; has its run finished?{hint}")
        self.digest = self.store.digest
        self._model, base = fields.get("model", "another model"), fields.get("base_adapter")
        if base and not self.is_full and not Path(base).is_dir():
            raise CheckpointError(
                f"{source} was trained on the weights in {base}, which is missing"
            )
        # The fully trained weights that this is, or that it was trained on.
        self.weights: Adapter | None = self if self.is_full else base and Adapter(base, family)

    def check_fits(self, shapes: dict[str, tuple[int, ...]]) -> None:
        stored = {path: form.shape for path, form in self.store.forms.items()}
        for path in {name.rpartition("/")[0] for name in stored}:
            down, up = stored.get(f"{path}/down"), stored.get(f"{path}/up")
            if not (down and up) or (*up[:-1], down[-1]) != shapes.get(path):
                raise CheckpointError(
                    f"{self.store.origin} was trained on {self._model}, and its {path} does not fit"
                )

    def lora(self) -> Params:
        return unflatten_dict(dict(self.store.read()), sep="/")


def replicated(tree: Params, mesh: Mesh | None) -> Params:
    return jax.device_put(tree, mesh and NamedSharding(mesh, PartitionSpec()))
