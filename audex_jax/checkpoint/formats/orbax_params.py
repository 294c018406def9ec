"""A tree of parameters as an orbax checkpoint, whatever the mesh that wrote or reads it.

Each parameter is saved as one array, or as several if it is quantized. Beside the checkpoint,
`contents.json` describes them all. Orbax is slow to import, so it is imported where it is used.
"""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from audex_jax.common.caching import size_in_bytes
from audex_jax.common.errors import CheckpointError
from audex_jax.common.files import write_json
from audex_jax.common.hosts import is_leader
from audex_jax.common.text_files import read_json
from modeling.quantized import Quantized
from modeling.weights import Params

ShardingOf = Callable[[str, tuple[int, ...]], Any]  # from a path and a shape

ARRAYS_FOLDER = "orbax"
CONTENTS = "contents.json"
BYTES_AT_A_TIME = 2**26
CHUNK_BYTES = 2**24


def write_orbax_params(folder: Path, params: Params) -> None:
    """Save `params` in `folder`, for `OrbaxParams` to read. Every host must call it."""
    import orbax.checkpoint as ocp

    flat = flatten_dict(params, sep="/")
    arrays = unflatten_dict({path: _arrays_of(value) for path, value in flat.items()}, sep="/")
    save_args = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=CHUNK_BYTES), arrays)
    request = ocp.args.PyTreeSave(arrays, save_args=save_args)
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(folder.resolve() / ARRAYS_FOLDER, request)
    if is_leader():
        write_json(folder / CONTENTS, {path: _form_to_json(value) for path, value in flat.items()})


class OrbaxParams:
    """The parameters saved in a folder. `forms` has their shapes and types, by path."""

    def __init__(self, folder: Path) -> None:
        self.origin = str(folder)
        self._arrays_folder = folder.resolve() / ARRAYS_FOLDER
        try:
            contents = read_json(folder / CONTENTS)
            self.forms = {path: _form_from_json(fields) for path, fields in contents.items()}
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise CheckpointError(f"{folder / CONTENTS} is damaged: {error}") from None

    @property
    def digest(self) -> str:
        """A digest that tells one save from another."""
        # Orbax names its data files at random, so they need not be read.
        names = sorted(file.name for file in self._arrays_folder.rglob("d/[!.]*"))
        return hashlib.sha256(" ".join(names).encode()).hexdigest()[:16]

    def read(self, sharding_of: ShardingOf | None = None) -> Iterator[tuple[str, Any]]:
        """Yield each path with its value, the largest first and a few at a time.

        Values are on the host. With `sharding_of`, each host reads its shards onto its devices.
        """
        group: dict[str, Any] = {}
        for path in sorted(self.forms, key=lambda path: -size_in_bytes(self.forms[path])):
            group[path] = self.forms[path]
            if size_in_bytes(group) >= BYTES_AT_A_TIME:
                yield from self._read_group(group, sharding_of)
                group = {}
        if group:
            yield from self._read_group(group, sharding_of)

    def read_one(self, path: str) -> Any:
        """Read one parameter onto the host."""
        ((_, value),) = self._read_group({path: self.forms[path]}, sharding_of=None)
        return value

    def _read_group(
        self, forms: dict[str, Any], sharding_of: ShardingOf | None
    ) -> Iterator[tuple[str, Any]]:
        item, restore_args = self._restore_request(forms, sharding_of)
        with _reporting_damage(self._arrays_folder):
            restored = flatten_dict(self._restore(item, restore_args), sep="/")
            for path, form in forms.items():
                arrays = {}
                for name, expected in _arrays_of(form).items():
                    arrays[name] = restored.pop(self._key(path, name))
                    if arrays[name].shape != expected.shape:
                        raise ValueError(f"{path} has another shape than {CONTENTS} says")
                value = form.replace(**arrays) if isinstance(form, Quantized) else arrays["values"]
                yield path, value

    def _restore_request(
        self, forms: dict[str, Any], sharding_of: ShardingOf | None
    ) -> tuple[Any, Any]:
        """Orbax's `item` and `restore_args` for these parameters."""
        import orbax.checkpoint as ocp

        item = {}
        restore_args = {}
        for path, form in forms.items():
            for name, array in _arrays_of(form).items():
                key = self._key(path, name)
                item[key] = array
                if sharding_of:
                    sharding = sharding_of(path, array.shape)
                    restore_args[key] = ocp.ArrayRestoreArgs(sharding=sharding)
                else:
                    restore_args[key] = ocp.RestoreArgs(restore_type=np.ndarray)
        return unflatten_dict(item, sep="/"), unflatten_dict(restore_args, sep="/")

    def _key(self, path: str, array_name: str) -> str:
        """The path of one of a parameter's arrays within the checkpoint."""
        return f"{path}/{array_name}"

    def _restore(self, item: Any, restore_args: Any) -> Any:
        import orbax.checkpoint as ocp

        is_partial = isinstance(item, dict)
        request = ocp.args.PyTreeRestore(item, restore_args, partial_restore=is_partial)
        with ocp.PyTreeCheckpointer() as checkpointer:
            return checkpointer.restore(self._arrays_folder, request)


class TrainingCheckpointParams(OrbaxParams):
    """The parameters in a training run's checkpoint, which holds the optimiser's state too."""

    def __init__(self, folder: Path) -> None:
        import orbax.checkpoint as ocp
        from etils import epath

        self.origin = str(folder)
        self._arrays_folder = folder / "default"
        with _reporting_damage(self._arrays_folder):
            metadata = ocp.PyTreeCheckpointHandler().metadata(epath.Path(self._arrays_folder))
            params, optimiser_state = metadata.tree
            flat = flatten_dict(params, sep="/")
        self._skipped_state = jax.tree.map(lambda _: ocp.PLACEHOLDER, optimiser_state)
        self.forms = {
            path: jax.ShapeDtypeStruct(array.shape, array.dtype) for path, array in flat.items()
        }

    def _key(self, path: str, array_name: str) -> str:
        return path

    def _restore(self, item: Any, restore_args: Any) -> Any:
        skipped = self._skipped_state
        params, _ = super()._restore([item, skipped], [restore_args, skipped])
        return params


@contextmanager
def _reporting_damage(folder: Path) -> Iterator[None]:
    """Turn any error in the block into a `CheckpointError` that names `folder`."""
    try:
        yield
    except Exception as error:  # orbax and its storage layer raise many kinds
        reason = str(error).partition("\n")[0][:200]
        raise CheckpointError(f"{folder} is damaged: {reason}") from None


def _arrays_of(value: Any) -> dict[str, Any]:
    """The arrays that a parameter is saved as, by name."""
    if not isinstance(value, Quantized):
        return {"values": value}
    arrays = {"codes": value.codes, "scales": value.scales}
    if value.minimums is not None:
        arrays["minimums"] = value.minimums
    return arrays


def _form_to_json(value: Any) -> dict[str, Any]:
    arrays = {name: [array.dtype.name, array.shape] for name, array in _arrays_of(value).items()}
    if not isinstance(value, Quantized):
        return {"arrays": arrays}
    return {"arrays": arrays, "block": value.block, "dtype": value.dtype}


def _form_from_json(fields: dict[str, Any]) -> Any:
    arrays: dict[str, Any] = {
        name: jax.ShapeDtypeStruct(tuple(shape), jnp.dtype(dtype))
        for name, (dtype, shape) in fields["arrays"].items()
    }
    if "block" not in fields:
        return arrays["values"]
    rows, columns = fields["block"]
    return Quantized(
        codes=arrays["codes"],
        scales=arrays["scales"],
        minimums=arrays.get("minimums"),
        block=(rows, columns),
        dtype=fields["dtype"],
    )
