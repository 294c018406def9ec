"""Running on each device's own shards (`shard_map`), as in Megatron's tensor parallelism.

The compiler cannot split a kernel, so this is what keeps the kernels on under a mesh. Where the
mesh does not divide a module evenly, its plain definition is left to the compiler.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import AbstractMesh, PartitionSpec
from jaxtyping import Array, Float, PyTree

from modeling.adapters import Adapted
from modeling.axes import RULES, Axes, sharding_for
from modeling.ops.attention import KVCache
from modeling.ops.dispatch import Backend, is_on_host, using
from modeling.ops.linear import Linear, Norm, linear
from modeling.ops.recurrences import RecurrentState
from modeling.quantized import Quantized

DATA, MODEL = RULES["slots"], RULES["mlp"]
WHOLE = PartitionSpec()

shard_map = partial(jax.shard_map, check_vma=False)


def mesh_of(tree: PyTree) -> AbstractMesh | None:
    """None on one device, and inside `shard_map`."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree))
    ours = (own for own in meshes if own.size > 1 and {DATA, MODEL} == set(own.axis_names))
    return next((own for own in ours if not own.manual_axes), None)


def by_slot(run: Callable[..., Any], *rows: Any, whole: Any = ()) -> Any:
    """`run(*whole, *rows)` for arrays with a row for each slot, each device taking its own."""
    if not (mesh := mesh_of((rows, whole))):
        return run(*whole, *rows)
    own = PartitionSpec(_data_axis(mesh, jax.tree.leaves(rows)[0]))
    specs = (*[WHOLE] * len(whole), *[own] * len(rows))
    return shard_map(run, mesh=mesh, in_specs=specs, out_specs=own)(*whole, *rows)


def column_parallel(x: Float[Array, "*rows I"], layer: Linear, axes: Axes) -> Array:
    """A layer whose outputs may be divided, such as a head's."""
    if not (mesh := mesh_of(layer)) or x.ndim < 2 or RULES.get(axes[1] or "") == MODEL:
        return linear(x, layer)
    spec = sharding_for(mesh, axes, layer.weight.shape, {}).spec
    if (weight := _specs_of(layer.weight, spec, mesh)) is None:
        return linear(x, layer)
    rows, specs = _data_axis(mesh, x), Linear(weight, PartitionSpec(spec[0]))  # type: ignore[arg-type]
    out = PartitionSpec(rows, *[None] * (x.ndim - 2), spec[0])
    return shard_map(linear, mesh=mesh, in_specs=(PartitionSpec(rows), specs), out_specs=out)(
        x, layer
    )


def run_branch(
    module: Any,
    x: Float[Array, "B T D"],
    *others: Any,
    norm: Norm,
    residual: Array | None,
    **by_row: Any,
) -> Any:
    """A mixer or a feed-forward, with one sum across `model`. A mixer's state comes first.

    The module says how many indivisible `units` its axes have, and what it is when `divided`.
    `by_row` are further arguments that have a value for each row of `x`.
    """
    params = nn.unbox(module.variables.get("params", {}))
    is_watched = module.is_initializing() or module.is_mutable_collection("intermediates")
    if is_watched or not (mesh := mesh_of(params)) or is_on_host(params):
        return module(x, *others, norm=norm, residual=residual, **by_row)
    flat, count = flatten_dict(params, sep="/"), mesh.shape[MODEL]
    axes = _logical_axes(local := module.clone(parent=None, name=None), x.shape[-1])
    layout = {
        path: sharding_for(mesh, axes[path], flat[path].shape, module.units).spec for path in axes
    }
    split, whole = _axes_by_fate(axes, layout) if count > 1 else (set(), set())
    specs = {path: _specs_of(flat[path], layout[path], mesh) for path in axes}
    if split:
        local = local.divided(count) if whole <= {"kv_heads"} else None
    if local is None or any(spec is None for spec in specs.values()):
        return module(x, *others, norm=norm, residual=residual, **by_row)

    def run(params: Mapping[str, Any], norm: Norm, by_row: Any, x: Array, *others: Any) -> Any:
        own = dict(params)
        for path in own:  # every device adds its part of the last layer's bias
            if (
                split
                and path.endswith("bias")
                and layout.get(f"{path[:-4]}weight", WHOLE)[1:] == (MODEL,)
            ):
                own[path] /= count
        variables = {"params": unflatten_dict(own, sep="/")}
        found = local.apply(variables, x, *others, norm=norm, **by_row)
        y, *state = found if others else (found,)
        return jax.lax.psum(y, MODEL) if split else y, *state

    data = _data_axis(mesh, x)
    rows, heads = PartitionSpec(data), MODEL if split and not whole else None
    state: Any = PartitionSpec(data, heads)
    if "groups" in module.units:
        state = RecurrentState(PartitionSpec(data, None, heads), state)  # type: ignore[arg-type]
    given = [state if isinstance(own, KVCache | RecurrentState) else rows for own in others]
    out = (rows, state) if others else (rows,)
    sharded = shard_map(run, mesh=mesh, in_specs=(specs, WHOLE, rows, rows, *given), out_specs=out)
    y, *after = sharded({path: flat[path] for path in axes}, norm, by_row, x, *others)
    y = y if residual is None else residual + y
    return (y, *after) if others else y


def _data_axis(mesh: AbstractMesh, rows: Any) -> str | None:
    return None if len(rows) % mesh.shape[DATA] else DATA


@cache
def _logical_axes(module: nn.Module, width: int) -> dict[str, Axes]:
    with using(Backend("cpu")):  # which traces no GPU kernel
        declare = partial(module.apply, {}, mutable="params")
        _, declared = jax.eval_shape(declare, jax.ShapeDtypeStruct((1, 1, width), jnp.float32))
    return {path: own.names for path, own in flatten_dict(declared["params"], sep="/").items()}


def _axes_by_fate(
    axes: Mapping[str, Axes], layout: Mapping[str, PartitionSpec]
) -> tuple[set[str | None], set[str | None]]:
    """The logical axes that the mesh divides, and those that it should and cannot."""
    pairs = {pair for path in axes for pair in zip(axes[path], layout[path], strict=True)}
    return {axis for axis, own in pairs if own}, {a for a, own in pairs if a in RULES and not own}


def _specs_of(value: Any, spec: PartitionSpec, mesh: AbstractMesh) -> Any:
    """For each leaf of a parameter. None if a shard would end inside a block of codes."""
    *stack, outputs, inputs = spec if len(spec) > 1 else (None, None)
    if isinstance(value, Adapted):
        base = _specs_of(value.base, spec, mesh)
        factors: Any = PartitionSpec(*stack, None, inputs), PartitionSpec(*stack, outputs, None)
        return None if base is None else Adapted(base, *factors)
    if isinstance(value, Quantized):
        for axis, size, block in zip((outputs, inputs), value.shape[-2:], value.block, strict=True):
            if axis and mesh.shape[axis] > 1 and size % (mesh.shape[axis] * block):
                return None
    return jax.tree.map(lambda _: spec, value)
