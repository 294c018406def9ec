"""A tree of parameters as an orbax checkpoint, whatever the mesh that wrote or reads it."""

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

ARRAYS, CONTENTS = "orbax", "contents.json"
BYTES_AT_A_TIME, CHUNK_BYTES = 2**26, 2**24


def write_orbax_params(folder: Path, params: Params) -> None:
    import orbax.checkpoint as ocp  # slow to import

    flat = flatten_dict(params, sep="/")
    arrays = _nested(flat)
    chunks = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=CHUNK_BYTES), arrays)
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(folder.resolve() / ARRAYS, ocp.args.PyTreeSave(arrays, save_args=chunks))
    if is_leader():
        write_json(folder / CONTENTS, {path: _described(value) for path, value in flat.items()})


class OrbaxParams:
    def __init__(self, folder: Path) -> None:
        self.origin, self._arrays = str(folder), folder.resolve() / ARRAYS
        try:
            contents = read_json(folder / CONTENTS)
            self.forms = {path: _form(fields) for path, fields in contents.items()}
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise CheckpointError(f"{folder / CONTENTS} is damaged: {error}") from None

    @property
    def digest(self) -> str:
        """Tells one save from another without reading it, since orbax names its files at random."""
        names = sorted(file.name for file in self._arrays.rglob("d/[!.]*"))
        return hashlib.sha256(" ".join(names).encode()).hexdigest()[:16]

    def read(self, sharding_of: ShardingOf | None = None) -> Iterator[tuple[str, Any]]:
        """Each path with its value, the largest first and a few at a time.

        Values are on the host. With `sharding_of`, each host reads its own shards to its devices.
        """
        group: dict[str, Any] = {}
        for path, form in sorted(self.forms.items(), key=lambda item: -size_in_bytes(item[1])):
            group[path] = form
            if size_in_bytes(group) >= BYTES_AT_A_TIME:
                yield from self._read(group, sharding_of)
                group = {}
        if group:
            yield from self._read(group, sharding_of)

    def _key(self, path: str, part: str) -> str:
        return f"{path}/{part}"

    def _restored(self, item: Any, restore_args: Any) -> Any:
        import orbax.checkpoint as ocp

        is_partial = isinstance(item, dict)
        request = ocp.args.PyTreeRestore(item, restore_args, partial_restore=is_partial)
        with ocp.PyTreeCheckpointer() as checkpointer:
            return checkpointer.restore(self._arrays, request)

    def _read(self, forms: dict[str, Any], sharding_of: ShardingOf | None) -> Iterator[Any]:
        import orbax.checkpoint as ocp

        wanted, how = {}, {}
        for path, form in forms.items():
            for name, part in _parts(form).items():
                wanted[key := self._key(path, name)] = part
                how[key] = ocp.RestoreArgs(restore_type=np.ndarray)
                if sharding_of:
                    how[key] = ocp.ArrayRestoreArgs(sharding=sharding_of(path, part.shape))
        item, restore_args = (unflatten_dict(own, sep="/") for own in (wanted, how))
        with _blaming(self._arrays):
            flat = flatten_dict(self._restored(item, restore_args), sep="/")
            for path, form in forms.items():
                parts = {name: flat.pop(self._key(path, name)) for name in _parts(form)}
                if any(parts[name].shape != part.shape for name, part in _parts(form).items()):
                    raise ValueError(f"{path} has another shape than {CONTENTS} says")
                value = form.replace(**parts) if isinstance(form, Quantized) else parts["values"]
                yield path, value


class TrainingCheckpointParams(OrbaxParams):
    """The parameters in a training run's checkpoint, which holds the optimiser's state too."""

    def __init__(self, folder: Path) -> None:
        import orbax.checkpoint as ocp
        from etils import epath

        self.origin, self._arrays = str(folder), folder / "default"
        with _blaming(self._arrays):
            params, state = ocp.PyTreeCheckpointHandler().metadata(epath.Path(self._arrays)).tree
            listed = flatten_dict(params, sep="/").items()
        self._unread = jax.tree.map(lambda _: ocp.PLACEHOLDER, state)
        self.forms = {path: jax.ShapeDtypeStruct(own.shape, own.dtype) for path, own in listed}

    def _key(self, path: str, part: str) -> str:
        return path

    def _restored(self, item: Any, restore_args: Any) -> Any:
        return super()._restored([item, self._unread], [restore_args, self._unread])[0]


@contextmanager
def _blaming(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # orbax and its storage layer raise many kinds
        reason = str(error).partition("\n")[0][:200]
        raise CheckpointError(f"{folder} is damaged: {reason}") from None


def _parts(value: Any) -> dict[str, Any]:
    if not isinstance(value, Quantized):
        return {"values": value}
    parts = {"codes": value.codes, "scales": value.scales, "minimums": value.minimums}
    return {name: part for name, part in parts.items() if part is not None}


def _nested(flat: dict[str, Any]) -> dict[str, Any]:
    return unflatten_dict({path: _parts(value) for path, value in flat.items()}, sep="/")


def _described(value: Any) -> dict[str, Any]:
    arrays = {name: [part.dtype.name, part.shape] for name, part in _parts(value).items()}
    if not isinstance(value, Quantized):
        return {"arrays": arrays}
    return {"arrays": arrays, "block": value.block, "dtype": value.dtype}


def _form(fields: dict[str, Any]) -> Any:
    parts: dict[str, Any] = {
        name: jax.ShapeDtypeStruct(tuple(shape), jnp.dtype(dtype))
        for name, (dtype, shape) in fields["arrays"].items()
    }
    if "block" not in fields:
        return parts["values"]
    rows, columns = fields["block"]
    codes, scales, minimums = parts["codes"], parts["scales"], parts.get("minimums")
    return Quantized(codes, scales, minimums, (rows, columns), fields["dtype"])
