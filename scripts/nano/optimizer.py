"""Muon for the matrices inside layers, and Adam for everything else."""

import jax
import optax
from optax.contrib import MuonDimensionNumbers

from modeling.weights import MATRIX, Params


def muon_and_adam(
    muon_rate: float, adam_rate: float, decay: float, *, steps: int, steady_share: float
) -> optax.GradientTransformation:
    """Build the optimiser, with gradient clipping and a schedule.

    The rates warm up for 40 steps, hold until `steady_share` of the run, and then fall to 1%.
    """
    steady_steps = int(steps * steady_share)
    warm_up = optax.linear_schedule(0, 1, 40)
    fall = optax.linear_schedule(1, 0.01, steps - steady_steps)
    schedule = optax.join_schedules([warm_up, fall], [steady_steps])

    def layer_matrices(params: Params) -> Params:
        def dimensions(path: jax.tree_util.KeyPath, leaf: jax.Array) -> MuonDimensionNumbers | None:
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            is_layer_matrix = name.startswith("backbone/") and name.endswith(MATRIX)
            return MuonDimensionNumbers(-1, -2) if is_layer_matrix else None

        return jax.tree.map_with_path(dimensions, params)

    muon = optax.contrib.muon(
        lambda step: muon_rate * schedule(step),
        weight_decay=decay,
        adam_learning_rate=lambda step: adam_rate * schedule(step),
        adam_b2=0.98,
        muon_weight_dimension_numbers=layer_matrices,
    )
    return optax.chain(optax.clip_by_global_norm(1.0), muon)
