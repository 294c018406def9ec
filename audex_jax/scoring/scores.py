"""Scoring examples in batches."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Float

from audex_jax.common.errors import GenerationError
from audex_jax.common.sizes import bucket, slots_for
from audex_jax.scoring.examples import Example, collated
from modeling.axes import RULES
from modeling.jit import PlatformJit
from modeling.weights import Params
from sampling import scoring
from sampling.scoring import Batch, ScoredHead

DEFAULT_BATCH_SIZE = 8

_nll = PlatformJit(scoring.nll, static_argnums=0)


def placed(batch: Batch, mesh: Mesh | None) -> Batch:
    return jax.device_put(batch, mesh and NamedSharding(mesh, PartitionSpec(RULES["slots"])))


def step_losses(
    head: ScoredHead,
    params: Params,
    examples: Sequence[Example],
    batch_size: int,
    mesh: Mesh | None,
) -> list[Float[np.ndarray, " steps"]]:
    """Of each example, at each of its steps. Examples of like length share a pass."""
    order, found = np.argsort([len(own) for own in examples], kind="stable"), {}
    size = slots_for(min(bucket(len(examples)), batch_size), mesh)
    for start in range(0, len(order), size):
        members = order[start : start + size]
        batch = collated([examples[index] for index in members], size)
        scores = np.asarray(_nll(head, params, placed(batch, mesh)).score)
        if not np.isfinite(scores).all():
            raise GenerationError("the model's output is NaN or infinite; check its weights")
        for slot, index in enumerate(members):
            found[index] = scores[slot, batch.loss_mask[slot, 1:]]
    return [found[index] for index in range(len(examples))]
