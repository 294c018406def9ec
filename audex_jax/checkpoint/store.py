"""A tree of parameters as an orbax checkpoint, whatever the mesh that wrote or reads it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from audex_jax.common.caching import size_in_bytes
from audex_jax.common.errors import CheckpointError
from audex_jax.common.files import write_json
from audex_jax.common.text_files import read_json
from modeling.quantized import Quantized
from modeling.weights import Params

ARRAYS, CONTENTS = "orbax", "contents.json"
BYTES_AT_A_TIME, CHUNK_BYTES = 2**26, 2**24


def write_store(folder: Path, params: Params) -> None:
    import orbax.checkpoint as ocp  # slow to import

    flat = flatten_dict(params, sep="/")
    arrays = _nested(flat)
    chunks = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=CHUNK_BYTES), arrays)
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(folder.resolve() / ARRAYS, ocp.args.PyTreeSave(arrays, save_args=chunks))
    write_json(folder / CONTENTS, {path: _described(value) for path, value in flat.items()})


class Store:
    def __init__(self, folder: Path) -> None:
        self.origin, self._folder = str(folder), folder
        try:
            contents = read_json(folder / CONTENTS)
            self.forms = {path: _form(fields) for path, fields in contents.items()}
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise CheckpointError(f"{folder / CONTENTS} is damaged: {error}") from None

    def read(self) -> Iterator[tuple[str, Any]]:
        """Each path with its value on the host, the largest first and a few at a time."""
        group: dict[str, Any] = {}
        for path, form in sorted(self.forms.items(), key=lambda item: -size_in_bytes(item[1])):
            group[path] = form
            if size_in_bytes(group) >= BYTES_AT_A_TIME:
                yield from self._read(group)
                group = {}
        if group:
            yield from self._read(group)

    def _read(self, forms: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        import orbax.checkpoint as ocp

        wanted = _nested(forms)
        on_host = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), wanted)
        request = ocp.args.PyTreeRestore(wanted, restore_args=on_host, partial_restore=True)
        try:
            with ocp.PyTreeCheckpointer() as checkpointer:
                arrays = checkpointer.restore(self._folder.resolve() / ARRAYS, request)
            flat = flatten_dict(arrays, sep="/")
            del arrays
            for path, form in forms.items():
                parts = {name: flat.pop(f"{path}/{name}") for name in _parts(form)}
                if any(parts[name].shape != part.shape for name, part in _parts(form).items()):
                    raise ValueError(f"{path} has another shape than {CONTENTS} says")
                value = form.replace(**parts) if isinstance(form, Quantized) else parts["values"]
                yield path, value
        except Exception as error:  # orbax and its storage layer raise many kinds
            reason = str(error).partition("\n")[0][:200]
            raise CheckpointError(f"{self._folder / ARRAYS} is damaged: {reason}") from None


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
