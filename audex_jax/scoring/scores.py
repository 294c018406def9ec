"""Scoring examples in batches."""

from collections.abc import Sequence
from functools import partial

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Float
from more_itertools import split_into

from audex_jax.common.errors import GenerationError
from audex_jax.common.sizes import bucket
from audex_jax.scoring.examples import Example, collated
from audex_jax.scoring.losses import nll_on
from audex_jax.scoring.passes import MemoryBudget, Pass, in_passes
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


def collated_pass(examples: Sequence[Example], one_pass: Pass, mesh: Mesh | None) -> Batch:
    """Return the batch of those of `examples` that are in `one_pass`, on the devices."""
    chosen = [examples[index] for index in one_pass.indices]
    return placed(collated(chosen, one_pass.slots, one_pass.length), mesh)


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
    build = partial(collated_pass, examples, mesh=mesh)
    lower = partial(_nll.on(jax.default_backend()).lower, backend, head, params)
    fits = partial(MemoryBudget(params, mesh).fits, lower=lower)
    lengths = [len(example) for example in examples]
    max_slots = min(bucket(len(examples)), batch_size)
    losses = {}
    for one_pass, batch in in_passes(lengths, max_slots, mesh, build, fits):
        scores = np.asarray(_nll(backend, head, params, batch).score)
        if not np.isfinite(scores).all():
            raise GenerationError("the model's output is NaN or infinite; check its weights")
        for slot, index in enumerate(one_pass.indices):
            first = examples[index].start - 1  # the first row has no score
            losses[index] = scores[slot, first : first + examples[index].steps]
    return [losses[index] for index in range(len(examples))]
