"""The training loop, which continues from where it was killed."""

import hashlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, PyTree

from audex_jax.common.errors import InputError, TrainingError
from modeling.weights import Params

Metrics = dict[str, Float[Array, ""]]
Loss = Callable[[Params, PyTree], tuple[Float[Array, ""], Metrics]]
Optimizer: TypeAlias = optax.GradientTransformation

CHECKPOINT_FORMAT = 1


class Step:
    """The programs of a step. `params` need only have shapes and shardings."""

    def __init__(self, loss: Loss, optimizer: Optimizer, params: Params) -> None:
        own, state, whole = _shardings(params, optimizer)

        def of_part(params: Params, part: PyTree) -> tuple[Metrics, Params]:
            (value, metrics), grads = jax.value_and_grad(loss, has_aux=True)(params, part)
            return {"loss": value, **metrics}, grads

        def update(params: Params, state: PyTree, grads: Params, value: Array) -> tuple[Any, Any]:
            updates, state = _update(optimizer, grads, state, params, value)
            return optax.apply_updates(params, updates), state

        self.init = jax.jit(optimizer.init, out_shardings=state)
        self.of_part = jax.jit(of_part, out_shardings=(whole, own))
        # Compiled apart from the gradient, so that a new batch shape does not compile it again.
        self.update = jax.jit(update, donate_argnums=(0, 1), out_shardings=(own, state))
        self._add = jax.jit(lambda *trees: jax.tree.map(jnp.add, *trees), donate_argnums=0)
        self._norm = jax.jit(optax.tree.norm)
        self.placed = lambda params: jax.device_put(params, own)

    def gradient(self, params: Params, batch: PyTree) -> tuple[dict[str, float], Params | None]:
        """Summed over the parts of a list. An empty one has no gradient."""
        total = None
        for part in batch if isinstance(batch, list) else [batch]:
            own = self.of_part(params, part)
            total = own if total is None else self._add(total, own)
        if total is None:
            return {"loss": 0.0, "gradient": 0.0}, None
        metrics = total[0] | {"gradient": self._norm(total[1])}
        return {name: float(value) for name, value in metrics.items()}, total[1]


def fit(
    loss: Loss,
    params: Params,
    optimizer: Optimizer,
    batch_at: Callable[[int, Params], PyTree],
    *,
    steps: int,
    folder: Path,
    iterations: int = 1,
    save_every: int = 500,
    keep: int = 2,
    report: Callable[[int, dict[str, float]], None] = lambda step, metrics: None,
    before_saving: Callable[[int, Params], None] = lambda step, params: None,
) -> Params:
    """Train to `steps`, starting from the newest checkpoint in `folder`. It consumes `params`.

    `batch_at` must depend on its arguments alone: then a resumed run equals an uninterrupted one.
    Each batch gives `iterations` updates, and the first one's figures are reported.
    """
    step = Step(loss, optimizer, params)
    state = step.init(params := step.placed(params))
    with _checkpoints(folder, keep) as checkpoints:
        if first := checkpoints.latest_step() or 0:
            like = jax.tree.map(ocp.utils.to_shape_dtype_struct, (params, state))
            jax.tree.map(lambda leaf: leaf.delete(), (params, state))
            params, state = checkpoints.restore(first, args=ocp.args.StandardRestore(like))
        for done in range(first, steps + (first < steps)):
            # Weights are saved only once they have given a finite loss, even the last ones.
            figures, grads = step.gradient(params, batch := batch_at(min(done, steps - 1), params))
            _check_finite(figures, done + 1, checkpoints)
            if done > first and (done % save_every == 0 or done == steps):
                before_saving(done, params)
                checkpoints.save(done, args=ocp.args.StandardSave((params, state)))
            if done == steps:
                break
            latest = figures
            for iteration in range(iterations if grads is not None else 0):
                if iteration:
                    latest, grads = step.gradient(params, batch)
                params, state = step.update(params, state, grads, np.float32(latest["loss"]))
                grads = None  # or it would stay beside the next one
            report(done + 1, figures)
    return params


def default_optimizer(rate: float, updates: int, warm_up_share: float) -> Optimizer:
    warm_up = math.floor(warm_up_share * updates)
    rates = optax.warmup_cosine_decay_schedule(
        rate / (warm_up + 1), rate, warm_up, updates, rate / 20
    )
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rates, b2=0.98))


def optimizer_digest(optimizer: Optimizer) -> str:
    """Of what it computes for a small matrix."""

    def first_update(params: Params, value: Array) -> Any:
        return _update(optimizer, params, optimizer.init(params), params, value)

    try:
        program = jax.jit(first_update).lower({"weight": np.ones((2, 2), "f4")}, np.float32(0))
    except (TypeError, ValueError, KeyError):  # it is made for this model's own tree
        return type(optimizer).__name__
    return hashlib.sha256(program.as_text().encode()).hexdigest()[:16]


def latest_step(folder: Path) -> int:
    return max((int(own.name) for own in folder.glob("*") if own.name.isdecimal()), default=0)


def _update(
    optimizer: Optimizer, grads: Params, state: PyTree, params: Params, value: Array
) -> Any:
    def no_line_search(*_: Any) -> None:
        raise InputError("an optimizer cannot search along a line here; give linesearch=None")

    extras = {"value": value, "grad": grads, "value_fn": no_line_search}
    return optax.with_extra_args_support(optimizer).update(grads, state, params, **extras)


def _shardings(params: Params, optimizer: Optimizer) -> tuple[PyTree, PyTree, Any]:
    """Of the parameters, of the optimiser's state, and of a number.

    A part of the state that has a parameter's path and shape is sharded like it.
    """
    whole = jax.tree.leaves(params)[0].sharding
    if not isinstance(whole, NamedSharding):
        return whole, whole, whole
    whole, by_path = whole.update(spec=PartitionSpec()), dict(jax.tree.leaves_with_path(params))

    def like_its_parameter(path: tuple[Any, ...], leaf: Any) -> NamedSharding:
        owners = (by_path.get(path[start:]) for start in range(len(path)))
        return next((o.sharding for o in owners if o is not None and o.shape == leaf.shape), whole)

    state = jax.tree.map_with_path(like_its_parameter, jax.eval_shape(optimizer.init, params))
    return jax.tree.map(lambda leaf: leaf.sharding, params), state, whole


def _check_finite(figures: dict[str, float], step: int, checkpoints: ocp.CheckpointManager) -> None:
    for name in ("loss", "gradient"):
        if not math.isfinite(figures[name]):
            folder, kept = checkpoints.directory, checkpoints.latest_step()
            outcome = f"{folder} keeps step {kept}" if kept else "nothing was saved yet"
            raise TrainingError(f"the {name} is {figures[name]} at step {step}; {outcome}")


def _checkpoints(folder: Path, keep: int) -> ocp.CheckpointManager:
    options = ocp.CheckpointManagerOptions(
        max_to_keep=keep, enable_async_checkpointing=False, cleanup_tmp_directories=True
    )
    metadata = {"format": CHECKPOINT_FORMAT}
    return ocp.CheckpointManager(folder.resolve(), options=options, metadata=metadata)
