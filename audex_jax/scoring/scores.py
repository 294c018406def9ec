"""Scoring examples in batches."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Float
from more_itertools import chunked, split_into

from audex_jax.common.errors import GenerationError
from audex_jax.common.sizes import bucket, slots_for
from audex_jax.scoring.examples import Example, collated
from audex_jax.scoring.losses import nll_on
from modeling.axes import RULES
from modeling.jit import PlatformJit
from modeling.ops.dispatch import Backend
from modeling.weights import Params
from sampling.scoring import Batch, ScoredHead

DEFAULT_BATCH_SIZE = 8

_nll = PlatformJit(nll_on, static_argnums=(0, 1))


def placed(batch: Batch, mesh: Mesh | None) -> Batch:
    """Put `batch` on the devices, with its slots divided over the mesh's `data` axis."""
    sharding = NamedSharding(mesh, PartitionSpec(RULES["slots"])) if mesh else None
    return jax.device_put(batch, sharding)


def losses_per_text(
    backend: Backend,
    head: ScoredHead,
    params: Params,
    groups: Sequence[Sequence[Example]],
    batch_size: int,
    mesh: Mesh | None,
) -> list[Float[np.ndarray, " steps"]]:
    """Return the loss at each step of each text, whose examples are one of `groups`."""
    examples = [example for group in groups for example in group]
    losses = _losses_per_example(backend, head, params, examples, batch_size, mesh)
    return [np.concatenate(pieces) for pieces in split_into(losses, map(len, groups))]


def _losses_per_example(
    backend: Backend,
    head: ScoredHead,
    params: Params,
    examples: Sequence[Example],
    batch_size: int,
    mesh: Mesh | None,
) -> list[Float[np.ndarray, " steps"]]:
    # Examples of like length share a pass.
    order = sorted(range(len(examples)), key=lambda index: len(examples[index]))
    size = slots_for(min(bucket(len(examples)), batch_size), mesh)
    losses = {}
    for indices in chunked(order, size):
        batch = collated([examples[index] for index in indices], size)
        scores = np.asarray(_nll(backend, head, params, placed(batch, mesh)).score)
        if not np.isfinite(scores).all():
            raise GenerationError("the model's output is NaN or infinite; check its weights")
        for slot, index in enumerate(indices):
            losses[index] = scores[slot, batch.loss_mask[slot, 1:]]
    return [losses[index] for index in range(len(examples))]
