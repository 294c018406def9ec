"""The training step, and a loop that continues from where it was killed."""

import math
from collections.abc import Callable
from pathlib import Path

import jax
import optax
import orbax.checkpoint as ocp
from jaxtyping import Array, Float, PyTree

from audex_jax.errors import TrainingError
from modeling.weights import Params

Metrics = dict[str, Float[Array, ""]]
Loss = Callable[[Params, PyTree], tuple[Float[Array, ""], Metrics]]
TrainStep = Callable[[Params, optax.OptState, PyTree], tuple[Params, optax.OptState, Metrics]]

CHECKPOINT_FORMAT = 1


def make_step(loss: Loss, optimizer: optax.GradientTransformation) -> TrainStep:
    """One update. It consumes the parameters and the optimiser state that it is given."""
    gradient = jax.jit(jax.value_and_grad(loss, has_aux=True))

    # Compiled apart from the gradient, so that a new batch shape does not compile it again.
    @jax.jit(donate_argnums=(0, 1))
    def update(params: Params, state: optax.OptState, grads: Params) -> tuple[Params, PyTree]:
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def step(
        params: Params, state: optax.OptState, batch: PyTree
    ) -> tuple[Params, optax.OptState, Metrics]:
        (value, metrics), grads = gradient(params, batch)
        params, state = update(params, state, grads)
        return params, state, {"loss": value, **metrics}

    return step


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
) -> Params:
    """Train to `steps`, starting from the newest checkpoint in `folder`.

    `batch_at` must depend on the step alone: then a resumed run equals an uninterrupted one.
    """
    step = make_step(loss, optimizer)
    params = jax.tree.map(jax.numpy.array, params)  # the step would consume the caller's arrays
    state = optimizer.init(params)
    with _checkpoints(folder) as checkpoints:
        done = checkpoints.latest_step() or 0
        if done:
            params, state = checkpoints.restore(
                done, args=ocp.args.StandardRestore((params, state))
            )
        while done < steps:
            params, state, metrics = step(params, state, batch_at(done))
            done += 1
            figures = {name: float(value) for name, value in metrics.items()}
            if not math.isfinite(figures["loss"]):
                raise TrainingError(
                    f"the loss is {figures['loss']} at step {done}; "
                    f"{folder} keeps the last good checkpoint"
                )
            report(done, figures)
            if done % save_every == 0 or done == steps:
                checkpoints.save(done, args=ocp.args.StandardSave((params, state)))
    return params


def _checkpoints(folder: Path) -> ocp.CheckpointManager:
    options = ocp.CheckpointManagerOptions(max_to_keep=2, enable_async_checkpointing=False)
    metadata = {"format": CHECKPOINT_FORMAT}
    return ocp.CheckpointManager(folder.resolve(), options=options, metadata=metadata)
