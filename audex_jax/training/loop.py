"""The optimiser's steps and their checkpoints. A run continues from where it was killed."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jaxtyping import Array, Float, PyTree

from audex_jax.common.errors import InputError, TrainingError
from modeling.weights import Params

Metrics = dict[str, Float[Array, ""]]
Loss = Callable[[Params, PyTree], tuple[Float[Array, ""], Metrics]]
Optimizer: TypeAlias = optax.GradientTransformation

CHECKPOINT_FORMAT = 1


class Step:
    """The jitted programs of a training step.

    Args:
        loss: From the parameters and a micro-batch, to the loss and other metrics.
        optimizer: Any optax optimiser.
        params: They need only have shapes and shardings.
    """

    def __init__(self, loss: Loss, optimizer: Optimizer, params: Params) -> None:
        def compute_gradients(params: Params, micro_batch: PyTree) -> tuple[Metrics, Params]:
            (value, metrics), grads = jax.value_and_grad(loss, has_aux=True)(params, micro_batch)
            return {"loss": value, **metrics}, grads

        def update(
            params: Params, opt_state: PyTree, grads: Params, loss_value: Array
        ) -> tuple[Params, PyTree]:
            updates, opt_state = compute_updates(optimizer, grads, opt_state, params, loss_value)
            return optax.apply_updates(params, updates), opt_state

        def add(total: PyTree, term: PyTree) -> PyTree:
            return jax.tree.map(jnp.add, total, term)

        shardings = _infer_shardings(params, optimizer)
        self.param_shardings = shardings.params
        self.init = jax.jit(optimizer.init, out_shardings=shardings.opt_state)
        self.compute_gradients = jax.jit(
            compute_gradients, out_shardings=(shardings.scalar, shardings.params)
        )
        # Compiled apart from the gradient, so that a new batch shape does not compile it again.
        self.update = jax.jit(
            update, donate_argnums=(0, 1), out_shardings=(shardings.params, shardings.opt_state)
        )
        self._add = jax.jit(add, donate_argnums=0)
        self._norm = jax.jit(optax.tree.norm)

    def accumulate_gradients(
        self, params: Params, batch: PyTree
    ) -> tuple[dict[str, float], Params | None]:
        """The metrics and the gradient of a batch, or their sums over a list of micro-batches.

        The metric `gradient` is the gradient's norm. An empty list has no gradient.
        """
        micro_batches = batch if isinstance(batch, list) else [batch]
        if not micro_batches:
            return {"loss": 0.0, "gradient": 0.0}, None
        total = self.compute_gradients(params, micro_batches[0])
        for micro_batch in micro_batches[1:]:
            total = self._add(total, self.compute_gradients(params, micro_batch))
        metrics, grads = total
        metrics["gradient"] = self._norm(grads)
        return {name: float(value) for name, value in metrics.items()}, grads


def fit(
    train_step: Step,
    params: Params,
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
    """Train to `steps`, starting from the newest checkpoint in `folder`.

    Args:
        train_step: The loss and the optimiser, as programs.
        params: The initial parameters, whose arrays are consumed.
        batch_at: From a step and the parameters, to a batch or a list of micro-batches. It must
            depend on its arguments alone: then a resumed run equals an uninterrupted one.
        steps: The number of batches.
        folder: Of the checkpoints.
        iterations: The updates on each batch.
        save_every: The steps between checkpoints.
        keep: How many checkpoints are kept.
        report: Called after each step, with the metrics of its first update.
        before_saving: Called before each checkpoint is written.
    """
    params = jax.device_put(params, train_step.param_shardings)
    opt_state = train_step.init(params)

    with _open_checkpoints(folder, keep) as checkpoints:

        def save(step: int, params: Params, opt_state: PyTree) -> None:
            before_saving(step, params)
            checkpoints.save(step, args=ocp.args.StandardSave((params, opt_state)))

        first_step = checkpoints.latest_step() or 0
        if first_step > 0:
            params, opt_state = _restore(checkpoints, first_step, (params, opt_state))
        if first_step >= steps:
            return params

        for step in range(first_step, steps):
            batch = batch_at(step, params)
            metrics, grads = train_step.accumulate_gradients(params, batch)
            # Weights are saved only once they have given a finite loss.
            _check_finite(metrics, step + 1, checkpoints)
            if step > first_step and step % save_every == 0:
                save(step, params, opt_state)

            num_updates = 0 if grads is None else iterations
            latest_metrics = metrics
            for iteration in range(num_updates):
                if iteration > 0:
                    latest_metrics, grads = train_step.accumulate_gradients(params, batch)
                loss_value = np.float32(latest_metrics["loss"])
                params, opt_state = train_step.update(params, opt_state, grads, loss_value)
                grads = None  # or it would stay in memory beside the next one
            report(step + 1, metrics)

        # No later step tries the final weights, so the last batch is taken once more.
        metrics, _ = train_step.accumulate_gradients(params, batch_at(steps - 1, params))
        _check_finite(metrics, steps + 1, checkpoints)
        save(steps, params, opt_state)
    return params


def default_optimizer(rate: float, updates: int, warm_up_share: float) -> Optimizer:
    """Adam with clipping. Its rate warms up, and follows a cosine down to a twentieth."""
    warmup_steps = math.floor(warm_up_share * updates)
    schedule = optax.warmup_cosine_decay_schedule(
        init_value=rate / (warmup_steps + 1),
        peak_value=rate,
        warmup_steps=warmup_steps,
        decay_steps=updates,
        end_value=rate / 20,
    )
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule, b2=0.98))


def find_latest_step(folder: Path) -> int:
    """The step of the newest checkpoint in `folder`, or 0."""
    steps = [int(entry.name) for entry in folder.glob("*") if entry.name.isdecimal()]
    return max(steps, default=0)


def compute_updates(
    optimizer: Optimizer, grads: Params, opt_state: PyTree, params: Params, loss_value: Array
) -> tuple[Params, PyTree]:
    """`optimizer.update`, with the extra arguments that some optimisers need."""

    def refuse_line_search(*_: Any) -> None:
        raise InputError("an optimizer cannot search along a line here; give linesearch=None")

    return optax.with_extra_args_support(optimizer).update(
        grads, opt_state, params, value=loss_value, grad=grads, value_fn=refuse_line_search
    )


class _Shardings(NamedTuple):
    params: PyTree
    opt_state: PyTree
    scalar: Sharding


def _infer_shardings(params: Params, optimizer: Optimizer) -> _Shardings:
    """Where the parameters, the optimiser's state and a metric go, given where `params` are.

    A leaf of the state whose path ends in a parameter's, and which has its shape, is sharded like
    that parameter. Any other is replicated.
    """
    first_sharding = jax.tree.leaves(params)[0].sharding
    if not isinstance(first_sharding, NamedSharding):  # all is on one device
        return _Shardings(params=first_sharding, opt_state=first_sharding, scalar=first_sharding)

    replicated = first_sharding.update(spec=PartitionSpec())
    params_by_path = dict(jax.tree.leaves_with_path(params))

    def sharding_for(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> NamedSharding:
        for start in range(len(path)):
            param = params_by_path.get(path[start:])
            if param is not None and param.shape == leaf.shape:
                return param.sharding
        return replicated

    abstract_opt_state = jax.eval_shape(optimizer.init, params)
    return _Shardings(
        params=jax.tree.map(lambda param: param.sharding, params),
        opt_state=jax.tree.map_with_path(sharding_for, abstract_opt_state),
        scalar=replicated,
    )


def _check_finite(metrics: dict[str, float], step: int, checkpoints: ocp.CheckpointManager) -> None:
    for name in ("loss", "gradient"):
        if math.isfinite(metrics[name]):
            continue
        checkpoints.wait_until_finished()
        if saved_step := checkpoints.latest_step():
            outcome = f"{checkpoints.directory} keeps step {saved_step}"
        else:
            outcome = "nothing was saved yet"
        raise TrainingError(f"the {name} is {metrics[name]} at step {step}; {outcome}")


def _open_checkpoints(folder: Path, keep: int) -> ocp.CheckpointManager:
    """A manager that copies the arrays to the host, and writes them while training goes on."""
    options = ocp.CheckpointManagerOptions(
        max_to_keep=keep, enable_async_checkpointing=True, cleanup_tmp_directories=True
    )
    metadata = {"format": CHECKPOINT_FORMAT}
    return ocp.CheckpointManager(folder.resolve(), options=options, metadata=metadata)


def _restore(checkpoints: ocp.CheckpointManager, step: int, initial: PyTree) -> PyTree:
    """Read a checkpoint with the shapes and shardings of `initial`, which is freed to make room."""
    abstract = jax.tree.map(ocp.utils.to_shape_dtype_struct, initial)
    for leaf in jax.tree.leaves(initial):
        leaf.delete()
    return checkpoints.restore(step, args=ocp.args.StandardRestore(abstract))
