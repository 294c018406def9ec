"""The process that checks kernels, with short loops and real kernels that have been sabotaged."""

import os
import sys
from contextlib import nullcontext
from unittest.mock import patch

import jax
import trials

from audex_jax.backend import catalogue, checking, timing
from audex_jax.backend.cases import Case
from modeling.config import MLPConfig
from modeling.ops.dispatch import KernelCall
from modeling.ops.gpu import linear, matmul
from modeling.ops.linear import mlp

SOUND, WRONG, HANGS, CRASHES = (f"linear/{form}/few_rows" for form in catalogue.FORMATS[:4])
FLAWS = {
    WRONG: patch.object(linear, "activated", lambda sums, _: sums[0]),
    HANGS: patch.object(matmul, "prefetch", lambda *_: None),  # so it waits for a load for ever
    CRASHES: patch.object(linear, "launch", lambda *_, **__: os._exit(139)),
}
SHORT_LOOPS = {"TURN_BYTES": 1024, "LOOP_BYTES": 1024, "MAX_COPIES": 2, "ROUNDS": 1}


def small_case(name):
    trial = trials.feed_forward(name.split("/")[1], 1, 64, MLPConfig(8))
    shapes = jax.eval_shape(lambda: trial.operands)
    return Case(KernelCall(mlp, name, shapes, trial.call.keywords), ("1 row",))


class FlawedChecker(checking.Checker):
    def check(self, cases):
        with FLAWS.get(cases[0].call.variant, nullcontext()):
            super().check(cases)


if __name__ == "__main__":
    with patch.multiple(timing, **SHORT_LOOPS), patch.object(checking, "Checker", FlawedChecker):
        checking.main(*sys.argv[1:])
