"""The training loop, which continues from where it was killed."""

import math
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, PyTree

from audex_jax.common.errors import TrainingError
from modeling.weights import Params

Metrics = dict[str, Float[Array, ""]]
Loss = Callable[[Params, PyTree], tuple[Float[Array, ""], Metrics]]

CHECKPOINT_FORMAT = 1


def fit(
    loss: Loss,
    params: Params,
    optimizer: optax.GradientTransformation,
    batch_at: Callable[[int], PyTree],
    *,
    steps: int,
    folder: Path,
    save_every: int = 500,
    report: Callable[[int, dict[str, float]], None] = lambda step, metrics: None,
    before_saving: Callable[[int, Params], None] = lambda step, params: None,
) -> Params:
    """Train to `steps`, starting from the newest checkpoint in `folder`. It consumes `params`.

    `batch_at` must depend on the step alone: then a resumed run equals an uninterrupted one. If it
    gives a list, the losses and gradients of its parts are added up.
    """
    gradient = _summed_over_parts(loss)

    # Compiled apart from the gradient, so that a new batch shape does not compile it again.
    @jax.jit(donate_argnums=(0, 1), out_shardings=_shardings(params, optimizer))
    def update(params: Params, state: optax.OptState, grads: Params) -> tuple[Params, PyTree]:
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params, state = jax.device_put((params, optimizer.init(params)), _shardings(params, optimizer))
    with _checkpoints(folder) as checkpoints:
        first = checkpoints.latest_step() or 0
        if first:
            like = ocp.args.StandardRestore((params, state))
            params, state = checkpoints.restore(first, args=like)
        for done in range(first, steps + 1):
            # Weights are saved only once they have given a finite loss, even the last ones.
            metrics, grads = gradient(params, batch_at(min(done, steps - 1)))
            figures = {name: float(value) for name, value in metrics.items()}
            _check_finite(figures, done + 1, checkpoints)
            if done > first and (done % save_every == 0 or done == steps):
                before_saving(done, params)
                checkpoints.save(done, args=ocp.args.StandardSave((params, state)))
            if done < steps:
                params, state = update(params, state, grads)
                report(done + 1, figures)
    return params


def _summed_over_parts(loss: Loss) -> Callable[[Params, PyTree], tuple[Metrics, Params]]:
    @jax.jit
    def of_part(params: Params, batch: PyTree) -> tuple[Metrics, Params]:
        (value, metrics), grads = jax.value_and_grad(loss, has_aux=True)(params, batch)
        return {"loss": value, **metrics}, grads

    add = jax.jit(lambda total, part: jax.tree.map(jnp.add, total, part), donate_argnums=0)
    norm = jax.jit(optax.tree.norm)

    def gradient(params: Params, batch: PyTree) -> tuple[Metrics, Params]:
        first, *others = batch if isinstance(batch, list) else [batch]
        metrics, grads = of_part(params, first)
        for part in others:
            metrics, grads = add((metrics, grads), of_part(params, part))
        return metrics | {"gradient": norm(grads)}, grads

    return gradient


def _shardings(params: Params, optimizer: optax.GradientTransformation) -> tuple[PyTree, PyTree]:
    """Of the parameters and of the optimiser's state, which is sharded like them."""
    own = jax.tree.map(lambda leaf: leaf.sharding, params)
    whole = jax.tree.leaves(own)[0]
    if not isinstance(whole, NamedSharding):
        return whole, whole
    state, replicated = jax.eval_shape(optimizer.init, params), whole.update(spec=PartitionSpec())
    return own, optax.tree.map_params(
        optimizer,
        lambda _, sharding: sharding,
        state,
        own,
        transform_non_params=lambda _: replicated,
    )


def _check_finite(figures: dict[str, float], step: int, checkpoints: ocp.CheckpointManager) -> None:
    for name in ("loss", "gradient"):
        if not math.isfinite(figures[name]):
            folder, kept = checkpoints.directory, checkpoints.latest_step()
            outcome = f"{folder} keeps step {kept}" if kept else "nothing was saved yet"
            raise TrainingError(f"the {name} is {figures[name]} at step {step}; {outcome}")


def _checkpoints(folder: Path) -> ocp.CheckpointManager:
    options = ocp.CheckpointManagerOptions(
        max_to_keep=2, enable_async_checkpointing=False, cleanup_tmp_directories=True
    )
    metadata = {"format": CHECKPOINT_FORMAT}
    return ocp.CheckpointManager(folder.resolve(), options=options, metadata=metadata)
