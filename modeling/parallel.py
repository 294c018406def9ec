"""Running modules on each device's shards (`shard_map`), as in Megatron's tensor parallelism.

The compiler cannot split a kernel, so this is what keeps the kernels on under a mesh. Where the
mesh does not divide a module evenly, its plain definition is left to the compiler.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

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

DATA = RULES["slots"]
MODEL = RULES["mlp"]
REPLICATED = PartitionSpec()

shard_map = partial(jax.shard_map, check_vma=False)


def mesh_of(tree: PyTree) -> AbstractMesh | None:
    """The mesh that `tree` is sharded over. None on one device, and inside `shard_map`."""
    for leaf in jax.tree.leaves(tree):
        mesh = jax.typeof(leaf).sharding.mesh
        if mesh.size > 1 and set(mesh.axis_names) == {DATA, MODEL} and not mesh.manual_axes:
            return mesh
    return None


def by_slot(run: Callable[..., Any], *rows: Any, whole: Any = ()) -> Any:
    """Call `run(*whole, *rows)` with the slots divided among the devices.

    Each of `rows` has a row for each slot, and `whole` is replicated.
    """
    mesh = mesh_of((rows, whole))
    if not mesh:
        return run(*whole, *rows)
    row_spec = PartitionSpec(_data_axis(mesh, jax.tree.leaves(rows)[0]))
    in_specs = (REPLICATED,) * len(whole) + (row_spec,) * len(rows)
    return shard_map(run, mesh=mesh, in_specs=in_specs, out_specs=row_spec)(*whole, *rows)


def column_parallel(x: Float[Array, "*rows I"], layer: Linear, axes: Axes) -> Array:
    """Apply a linear layer whose outputs may be divided among the devices, such as a head."""
    mesh = mesh_of(layer)
    has_sharded_inputs = RULES.get(axes[1] or "") == MODEL
    if not mesh or x.ndim < 2 or has_sharded_inputs:
        return linear(x, layer)
    spec = sharding_for(mesh, axes, layer.weight.shape, {}).spec
    weight_specs = _leaf_specs(layer.weight, spec, mesh)
    if weight_specs is None:
        return linear(x, layer)
    data_axis = _data_axis(mesh, x)
    output_axis = spec[0]
    layer_specs = Linear(weight_specs, PartitionSpec(output_axis))  # type: ignore[arg-type]
    sharded_linear = shard_map(
        linear,
        mesh=mesh,
        in_specs=(PartitionSpec(data_axis), layer_specs),
        out_specs=PartitionSpec(data_axis, *[None] * (x.ndim - 2), output_axis),
    )
    return sharded_linear(x, layer)


def run_branch(
    module: Any,
    x: Float[Array, "B T D"],
    *others: Any,
    norm: Norm,
    residual: Array | None,
    **by_row: Any,
) -> Any:
    """Run a mixer or a feed-forward network on its shards, with one sum across `model`.

    A mixer's state is the first of `others`. `by_row` are keyword arguments that have a value for
    each row of `x`. The module says how many indivisible `units` its axes have, and what it is
    when `divided`.
    """
    params = nn.unbox(module.variables.get("params", {}))
    plan = _plan_branch(module, params, x.shape[-1])
    if plan is None:
        return module(x, *others, norm=norm, residual=residual, **by_row)
    has_state = bool(others)

    def run_shard(
        shard: Mapping[str, Any], norm: Norm, by_row: Any, x: Array, *others: Any
    ) -> tuple[Any, ...]:
        variables = {"params": unflatten_dict(_divide_output_biases(shard, plan), sep="/")}
        result = plan.local_module.apply(variables, x, *others, norm=norm, **by_row)
        y, *state = result if has_state else (result,)
        if plan.is_split:
            y = jax.lax.psum(y, MODEL)
        return y, *state

    data_axis = _data_axis(plan.mesh, x)
    row_spec = PartitionSpec(data_axis)
    state_spec: Any = PartitionSpec(data_axis, plan.state_axis)
    if "groups" in module.units:
        conv_spec: Any = PartitionSpec(data_axis, None, plan.state_axis)
        state_spec = RecurrentState(conv=conv_spec, ssm=state_spec)
    other_specs = [
        state_spec if isinstance(other, KVCache | RecurrentState) else row_spec for other in others
    ]
    run_shards = shard_map(
        run_shard,
        mesh=plan.mesh,
        in_specs=(plan.leaf_specs, REPLICATED, row_spec, row_spec, *other_specs),
        out_specs=(row_spec, state_spec) if has_state else (row_spec,),
    )
    y, *new_state = run_shards(plan.params, norm, by_row, x, *others)
    if residual is not None:
        y = residual + y
    return (y, *new_state) if has_state else y


class _BranchPlan(NamedTuple):
    """How a mixer or a feed-forward network is divided over a mesh. Its dicts are keyed by path."""

    mesh: AbstractMesh
    local_module: nn.Module  # what each device runs
    params: dict[str, Any]
    param_specs: dict[str, PartitionSpec]
    leaf_specs: dict[str, Any]  # the same for each leaf of a quantized or adapted matrix
    is_split: bool  # whether each device along `model` makes a partial sum of the output
    state_axis: str | None  # the mesh axis that divides the state's heads


def _plan_branch(module: Any, params: PyTree, width: int) -> _BranchPlan | None:
    """Plan the division of `module`, or return None if it is left to the compiler."""
    if module.is_initializing() or module.is_mutable_collection("intermediates"):
        return None
    mesh = mesh_of(params)
    if not mesh or is_on_host(params):
        return None

    local_module = module.clone(parent=None, name=None)
    axes = _logical_axes(local_module, width)
    flat_params = flatten_dict(params, sep="/")
    param_specs = {
        path: sharding_for(mesh, axes[path], flat_params[path].shape, module.units).spec
        for path in axes
    }
    leaf_specs = {path: _leaf_specs(flat_params[path], param_specs[path], mesh) for path in axes}
    if any(specs is None for specs in leaf_specs.values()):
        return None

    split_axes, indivisible_axes = _classify_axes(axes, param_specs)
    is_split = mesh.shape[MODEL] > 1 and bool(split_axes)
    if is_split:
        if indivisible_axes - {"kv_heads"}:  # only KV heads can be replicated beside split axes
            return None
        local_module = local_module.divided(mesh.shape[MODEL])
        if local_module is None:
            return None
    return _BranchPlan(
        mesh=mesh,
        local_module=local_module,
        params={path: flat_params[path] for path in axes},
        param_specs=param_specs,
        leaf_specs=leaf_specs,
        is_split=is_split,
        state_axis=MODEL if is_split and not indivisible_axes else None,
    )


def _divide_output_biases(shard: Mapping[str, Any], plan: _BranchPlan) -> dict[str, Any]:
    """Divide the last layer's bias by the number of devices, since each adds it before the sum."""
    params = dict(shard)
    if not plan.is_split:
        return params
    for path in params:
        if not path.endswith("bias"):
            continue
        weight_spec = plan.param_specs.get(path.removesuffix("bias") + "weight", REPLICATED)
        if weight_spec[1:] == (MODEL,):
            params[path] /= plan.mesh.shape[MODEL]
    return params


def _data_axis(mesh: AbstractMesh, rows: Any) -> str | None:
    """The mesh axis that divides `rows`, or None if they do not divide evenly."""
    return None if len(rows) % mesh.shape[DATA] else DATA


@cache
def _logical_axes(module: nn.Module, width: int) -> dict[str, Axes]:
    """The logical axes of each parameter that `module` declares, by its path."""
    with using(Backend("cpu")):  # which traces no GPU kernel
        declare = partial(module.apply, {}, mutable="params")
        _, declared = jax.eval_shape(declare, jax.ShapeDtypeStruct((1, 1, width), jnp.float32))
    return {path: boxed.names for path, boxed in flatten_dict(declared["params"], sep="/").items()}


def _classify_axes(
    axes: Mapping[str, Axes], specs: Mapping[str, PartitionSpec]
) -> tuple[set[str | None], set[str | None]]:
    """The logical axes that the mesh divides, and those that it should divide but cannot."""
    split: set[str | None] = set()
    indivisible: set[str | None] = set()
    for path in axes:
        for logical_axis, mesh_axis in zip(axes[path], specs[path], strict=True):
            if mesh_axis:
                split.add(logical_axis)
            elif logical_axis in RULES:
                indivisible.add(logical_axis)
    return split, indivisible


def _leaf_specs(value: Any, spec: PartitionSpec, mesh: AbstractMesh) -> Any:
    """The spec of each leaf of a parameter. None if a shard would end inside a block of codes."""
    *stack, outputs, inputs = spec if len(spec) > 1 else (None, None)
    if isinstance(value, Adapted):
        base = _leaf_specs(value.base, spec, mesh)
        factors: Any = PartitionSpec(*stack, None, inputs), PartitionSpec(*stack, outputs, None)
        return None if base is None else Adapted(base, *factors)
    if isinstance(value, Quantized):
        for axis, size, block in zip((outputs, inputs), value.shape[-2:], value.block, strict=True):
            if axis and mesh.shape[axis] > 1 and size % (mesh.shape[axis] * block):
                return None
    return jax.tree.map(lambda _: spec, value)
