"""Running an encoder on many clips, of which those of one padded length share a pass."""

from collections import defaultdict
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree
from more_itertools import chunked

from audex_jax.backend.programs import apply_module
from audex_jax.common.sizes import bucket, widest_batch
from modeling.weights import Params

MAX_BATCH_SIZE = 16
# About 90 s at 24 kHz, so a pass takes no more memory than the longest clip does alone.
MAX_BATCH_SAMPLES = 2**21


def apply_in_batches(module: Any, params: Params, clips: Sequence[tuple[Any, ...]]) -> list[PyTree]:
    """Return the module's output for each clip.

    A clip is the module's arguments without their batch axis. The first is its padded samples.
    """
    indices_by_length = defaultdict(list)
    for index, (samples, *_) in enumerate(clips):
        indices_by_length[len(samples)].append(index)

    outputs = {}
    for length, indices in indices_by_length.items():
        size = widest_batch(min(bucket(len(indices)), MAX_BATCH_SIZE), length, MAX_BATCH_SAMPLES)
        for chunk in chunked(indices, size):
            slots = chunk + chunk[:1] * (size - len(chunk))  # so that it compiles nothing new
            columns = zip(*(clips[index] for index in slots), strict=True)
            batch = jax.device_get(apply_module(module, params, *map(np.stack, columns)))
            for slot, index in enumerate(chunk):
                outputs[index] = jax.tree.map(itemgetter(slot), batch)
    return [outputs[index] for index in range(len(clips))]
