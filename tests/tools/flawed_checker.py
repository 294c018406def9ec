"""The process that checks kernels, on small calls, with real kernels that have been sabotaged."""

import os
import sys
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

from audex_jax.backend import checking, trials
from modeling.config import MLPConfig
from modeling.ops.gpu import linear, matmul

SOUND, WRONG, HANGS, CRASHES = (f"linear/{form}/few_rows" for form in trials.FORMATS[:4])
FLAWS = {
    WRONG: patch.object(linear, "activated", lambda sums, _: sums[0]),
    HANGS: patch.object(matmul, "prefetch", lambda *_: None),  # so it waits for a load for ever
    CRASHES: patch.object(linear, "launch", lambda *_: os._exit(139)),
}


def measure(name, sound=checking.measure):
    checking.KERNELS[name] = [partial(trials.feed_forward, name.split("/")[1], 1, 64, MLPConfig(8))]
    with FLAWS.get(name, nullcontext()):
        return sound(name)


if __name__ == "__main__":
    with patch.multiple(checking, CALLS=2, PROGRAMS=1, ROUNDS=1, measure=measure):
        checking.main(*sys.argv[1:])
