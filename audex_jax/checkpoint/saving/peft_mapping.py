"""Turning a LoRA on our parameters into one on a release's torch modules, and back.

A name table says how a parameter lies in a module's weight: it may be some of its rows, in another
order, or one matrix of a stack. The rows of `up` follow those of the weight, and `down` is whole.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from audex_jax.checkpoint.formats.peft_folder import MERGE_ADVICE, ModuleLora, PeftFolder, PeftLora
from audex_jax.checkpoint.loading.host_arrays import on_host
from audex_jax.checkpoint.names import Shape, Source
from audex_jax.checkpoint.network import Network
from audex_jax.checkpoint.saving.base_weights import (
    EMBEDDING_TABLES,
    BaseWeights,
    is_held_form_of,
)
from audex_jax.common.errors import InputError
from modeling.weights import MATRIX, Params

HEAD = "head/weight"
# transformers 5 gives these prefixes of stored names another name in the model that it builds.
RENAMED_PREFIXES = ("backbone.", "model.language_model.")
NEW_PREFIX = "model."


class _Part(NamedTuple):
    """A parameter that takes values from a module's weight."""

    path: str
    source: Source
    position: int  # of the module's matrix in a stack, or else 0


class _Modules:
    """The torch modules whose weights are the matrices of a network."""

    def __init__(self, network: Network) -> None:
        self.parts: dict[str, list[_Part]] = defaultdict(list)
        self.shapes: dict[str, Shape] = {}
        for path, shape in network.shapes.items():
            source = network.names[path]
            weight_shape = source.tensor_shape(shape)
            if not path.endswith(MATRIX) or len(weight_shape) != 2 or source.axis or source.layout:
                continue
            for position, module in enumerate(_module_names(source)):
                self.parts[module].append(_Part(path, source, position))
                self.shapes[module] = weight_shape

        # torch has two modules for an embedding table that is the head too.
        self.tied_table: str | None = None
        self.tied_head: str | None = None
        if HEAD in network.names and HEAD not in network.shapes:
            table = "codes/weight" if "codes/weight" in network.shapes else "embedding/weight"
            (self.tied_table,) = _module_names(network.names[table])
            (self.tied_head,) = _module_names(network.names[HEAD])

    def stored_name(self, module: str) -> str:
        """The name under which the release stores `module`, which transformers may have renamed."""
        if module not in self.parts and module.startswith(NEW_PREFIX):
            for prefix in RENAMED_PREFIXES:
                candidate = prefix + module.removeprefix(NEW_PREFIX)
                if candidate in self.parts:
                    return candidate
        return module

    def is_embedding(self, module: str) -> bool:
        return self.parts[module][0].path.endswith(EMBEDDING_TABLES)


def _module_names(source: Source) -> list[str]:
    """The modules that hold `source`. There are none if its tensors are not named as torch's."""
    suffix = "." if source.packing and source.packing.is_gptq else ".weight"
    return [name.removesuffix(suffix) for name in source.names if name.endswith(suffix)]


def lora_from_peft(peft: PeftFolder, network: Network, base: BaseWeights) -> Params:
    """Read a PEFT adapter as the factors of `network`, whose weights are `base`, on the host."""
    modules = _Modules(network)
    loras = {modules.stored_name(name): lora for name, lora in peft.read_modules().items()}
    _merge_tied_head(loras, modules, peft)
    _validate_modules(loras, modules, peft)
    _validate_whole_weights(peft, modules, base)

    matrices: dict[str, dict[int, ModuleLora]] = defaultdict(dict)
    for module, lora in loras.items():
        for path, source, position in modules.parts[module]:
            if part := _select_rows(lora, source):
                matrices[path][position] = part

    factors = {}
    for path, by_index in matrices.items():
        source = network.names[path]
        if source.is_stacked:
            factors[path] = _stack(by_index, len(source.names))
        else:
            factors[path] = {"down": by_index[0].down, "up": by_index[0].up}
    return unflatten_dict(factors, sep="/")


def _merge_tied_head(loras: dict[str, ModuleLora], modules: _Modules, peft: PeftFolder) -> None:
    """Take a tied head's LoRA out of `loras`. It must be that of its table, which serves both."""
    if modules.tied_table is None or modules.tied_head is None:
        return
    head = loras.pop(modules.tied_head, None)
    table = loras.get(modules.tied_table)
    if head is None and (table is None or peft.ties_embeddings):
        return
    if head and table and _are_equal(head, table):
        return
    peft.refuse(
        f"{modules.tied_table} and {modules.tied_head} are one matrix in this model, and the "
        "adapter changes them differently; train it with ensure_weight_tying=True, or on neither"
    )


def _are_equal(first: ModuleLora, second: ModuleLora) -> bool:
    """Whether two LoRAs make the same change, wherever each keeps its scale."""
    if (len(first.up), first.down.shape[1]) != (len(second.up), second.down.shape[1]):
        return False
    # The changes themselves are as large as a table, so compare what they do to a few vectors.
    probes = np.random.default_rng(0).standard_normal((first.down.shape[1], 4))
    expected = first.up @ (first.down @ probes)
    difference = second.up @ (second.down @ probes) - expected
    return bool(np.abs(difference).max() <= 1e-5 * np.abs(expected).max())


def _validate_modules(loras: Mapping[str, ModuleLora], modules: _Modules, peft: PeftFolder) -> None:
    for module, lora in loras.items():
        if module not in modules.parts:
            known = [name for name, parts in modules.parts.items() if "/layer_" in parts[0].path]
            hint = f"those are named like {known[0]}" if known else "load the original release"
            peft.refuse(f"{module} is not a matrix that can take a LoRA in this model; {hint}")
        shape = (len(lora.up), lora.down.shape[1])
        if shape != modules.shapes[module]:
            peft.refuse(
                f"{module} does not fit: it was trained as {list(shape)} on "
                f"{peft.base_model or 'another model'}, and is {list(modules.shapes[module])} here"
            )


def _validate_whole_weights(peft: PeftFolder, modules: _Modules, base: BaseWeights) -> None:
    """Refuse a weight that is stored whole, unless it is a mere copy of the base's."""
    for name, weight in peft.read_whole_weights().items():
        module = modules.stored_name(name)
        if module == modules.tied_head and modules.tied_table:
            module = modules.tied_table
        is_copy = modules.shapes.get(module) == weight.shape and all(
            _is_copy_of_base(base, part.path, weight[part.source.selection])
            for part in modules.parts[module]
        )
        if not is_copy:
            peft.refuse(f"it replaces the weight of {name}, which a LoRA cannot; {MERGE_ADVICE}")


def _is_copy_of_base(base: BaseWeights, path: str, weight: np.ndarray) -> bool:
    if base.network.shapes.get(path) != weight.shape:
        return False
    stored = base.read(path)
    # Either may be the narrower: peft's model may be bfloat16, and ours converted to int8.
    return is_held_form_of(path, stored, weight) or is_held_form_of(path, weight, stored)


def _select_rows(lora: ModuleLora, source: Source) -> ModuleLora | None:
    """The LoRA of those rows of a module that `source` takes, or None if it leaves them alone."""
    up = lora.up[source.selection]
    if len(up) == len(lora.up) or not lora.up.any():
        return lora._replace(up=up)
    # In a module that `lora_to_peft` fused, each part uses only some of the ranks.
    is_used = up.any(axis=0)
    if not is_used.any():
        return None
    return ModuleLora(lora.down[is_used], up[:, is_used])


def _stack(by_index: Mapping[int, ModuleLora], count: int) -> dict[str, np.ndarray]:
    """The factors of a stack of `count` matrices. Zeros fill in for missing ranks and matrices."""
    rank = max(len(lora.down) for lora in by_index.values())
    first = next(iter(by_index.values()))
    down = np.zeros((count, rank, first.down.shape[1]), np.float32)
    up = np.zeros((count, len(first.up), rank), np.float32)
    for index, lora in by_index.items():
        down[index, : len(lora.down)] = lora.down
        up[index, :, : len(lora.down)] = lora.up
    return {"down": down, "up": up}


def lora_to_peft(lora: Params, network: Network) -> PeftLora:
    """The factors `lora` of `network`, as the LoRA of each torch module that they change."""
    factors = flatten_dict(lora, sep="/")
    paths = {key.rpartition("/")[0] for key in factors}
    modules = _Modules(network)
    _validate_writable(paths, modules)

    loras = {}
    for module, parts in modules.parts.items():
        downs = []
        ups = []
        # Parts that are fused in one module have ranks of their own, which are zero elsewhere.
        for path, source, _ in parts:
            if path not in paths:
                continue
            down = on_host(factors[f"{path}/down"])
            up = np.zeros((modules.shapes[module][0], len(down)), np.float32)
            up[source.selection] = on_host(factors[f"{path}/up"])
            downs.append(down)
            ups.append(up)
        if downs:
            is_embedding = modules.is_embedding(module)
            loras[module] = ModuleLora(np.vstack(downs), np.hstack(ups), is_embedding)
    if modules.tied_head and modules.tied_table in loras:
        loras[modules.tied_head] = loras[modules.tied_table]._replace(is_embedding=False)
    targets = {module: _target_name(module) for module in loras}
    return PeftLora(loras, targets, ties_embeddings=modules.tied_head in loras)


def _validate_writable(paths: set[str], modules: _Modules) -> None:
    sources = {part.path: part.source for parts in modules.parts.values() for part in parts}
    for path in sorted(paths):
        # transformers joins the modules of routed experts into one, and peft would then skip them.
        if path not in sources or sources[path].is_stacked:
            raise InputError(
                f"PEFT's format has no place for a LoRA on {path}, which is no torch module of its "
                "own in this release; train without that target, or export the model merged"
            )


def _target_name(module: str) -> str:
    """The end of the name `module` by which peft finds it, even if transformers renamed it."""
    for prefix in RENAMED_PREFIXES:
        if module.startswith(prefix):
            return module.removeprefix(prefix)
    return module
