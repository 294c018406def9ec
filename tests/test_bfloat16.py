"""The releases load in bfloat16. Their teacher-forced scores must stay close to float32's."""

from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import FAMILIES
from helpers import TEXT, expected, request_args

import audex_jax
from audex_jax.backend.placement import Placement
from audex_jax.synthesis.pipeline import Pipeline
from modeling import rotary
from modeling.layers import recurrent
from modeling.ops import cpu, matmul
from modeling.ops.dispatch import Backend, using
from modeling.quantized import Quantized
from sampling import step
from sampling.settings import SamplerSpec
from scripts.benchmarks.speech import forced

ci_only, exhaustive = pytest.mark.ci_only, pytest.mark.exhaustive
pytestmark = ci_only

# On `error_of`. Each is about twice what was measured, and at most half of what a fault gives.
BOUNDS = {
    "audex/hybrid": 0.03,
    "audex/dense": 0.05,
    "outetts/qwen3": 0.03,
    "outetts/llama": 0.045,
    "higgs/tiny": 0.1,
    "ming/moe": 0.0045,
    "ming/dense": 0.003,
    "drama/small": 1.0,  # float32 moves as far when its weights are rounded
}
QUICK = ("audex/hybrid", "outetts/qwen3", "higgs/tiny")
FRAMES = 400  # errors in a recurrent state or in RoPE take hundreds of steps to show
PREFILLED = 8  # rows of the prompt; the rest go through decode steps

_planted = jax.make_user_context(None)  # so that JAX reuses no trace across a fault


def rounded(tree):
    return jax.tree.map(lambda a: jax.lax.reduce_precision(a, 8, 7), tree)


def sums_in_bfloat16():
    exact = matmul._contract

    def contract(rows, weight):
        matrix = weight.expanded() if isinstance(weight, Quantized) else weight
        if matrix.dtype != jnp.bfloat16:
            return exact(rows, weight)

        def add(total, columns):
            return rounded(total + columns[0][..., None] * columns[1][..., None, :]), None

        columns = [jnp.moveaxis(rounded(a.astype(jnp.float32)), -1, 0) for a in (rows, matrix)]
        zeros = jnp.zeros_like(jax.eval_shape(exact, rows, weight))
        return jax.lax.scan(add, zeros, columns)[0]

    return patch.object(matmul, "_contract", contract)


def state_in_bfloat16():
    def rounding(operation):
        def run(*operands, **static):
            y, state = operation(*operands, **static)
            return y, rounded(state)

        return run

    return patch.multiple(
        recurrent, mamba=rounding(recurrent.mamba), gated_delta=rounding(recurrent.gated_delta)
    )


def angles_in_bfloat16():
    exact = rotary.cos_and_sin
    return patch.object(
        rotary, "cos_and_sin", lambda angles, config: exact(rounded(angles), config)
    )


@contextmanager
def planted(fault):
    """With XLA's products, since the CPU's own kernel would bypass a fault."""
    with fault(), _planted(fault.__name__), patch.object(cpu, "suits", lambda *_: False):
        yield


@pytest.fixture(scope="module")
def in_bfloat16(checkpoint):
    @cache
    def load(case):
        root = checkpoint(case)
        codec = root / "codec" if (root / "codec").exists() else None
        return audex_jax.load(root / "model", codec=codec, dtype="bfloat16")

    return load


def speech_of(case):
    """The case's plain request, with its frames repeated."""
    frames = expected(case)["plain.frames"]
    return request_args(case, "plain")["text"], np.resize(frames, (FRAMES, frames.shape[1]))


def scored(tts, case):
    return tts.score(*speech_of(case))


def decoded(tts, case):
    """The scores from a chunk of prefill and then a step for each row, with a GPU's KV cache."""
    head, batch = tts._family.head, tts.batch(*speech_of(case))
    config = step.DecodeConfig(head, SamplerSpec(), "bfloat16")

    @jax.jit
    def run(params, batch):
        def advance(state, rows):
            count = jnp.full(1, jax.tree.leaves(rows)[0].shape[2])
            state, hidden = step.forward(config, params, state, rows, count)
            return state, hidden[0, 0]

        state = step.empty_cache(config, 1, batch.loss_mask.shape[1]).backbone
        state, first = advance(state, jax.tree.map(lambda a: a[:, None, :PREFILLED], batch.rows))
        each = jax.tree.map(lambda a: a[0, PREFILLED:-1, None, None, None], batch.rows)
        _, later = jax.lax.scan(advance, state, each)
        return head.nll(params, jnp.concatenate([first, later[:, 0]])[None], batch).score

    with using(Backend("gpu")):
        losses = np.asarray(run(tts.params["lm"], batch))[np.asarray(batch.loss_mask[:, 1:])]
    return -losses if tts.score_name == "log_probability" else losses


def error_of(got, want):
    """What nine steps in ten stay within, or the mean. A router's near tie may spoil a few."""
    assert got.shape == want.shape
    errors = np.abs(got - want)
    return max(np.quantile(errors, 0.9), errors.mean())


def cases(*run_always):
    return [pytest.param(case, marks=() if case in run_always else exhaustive) for case in BOUNDS]


@pytest.mark.parametrize("case", cases(*QUICK, "ming/moe", "drama/small"))
def test_scores_are_close_to_float32s(case, model, in_bfloat16):
    assert 0 < error_of(scored(in_bfloat16(case), case), scored(model(case), case)) < BOUNDS[case]


@pytest.mark.parametrize("case", cases(*QUICK))
def test_decode_steps_are_close_to_float32s_scores(case, model, in_bfloat16):
    assert error_of(decoded(in_bfloat16(case), case), scored(model(case), case)) < BOUNDS[case]


@exhaustive
@pytest.mark.parametrize("name", ["audex", "outetts", "higgs", "drama"])  # Ming has no logits
def test_what_the_engine_samples_is_as_likely_in_float32(name, model, in_bfloat16):
    case = FAMILIES[name][0]
    tts = in_bfloat16(case)
    as_on_a_gpu = audex_jax.TTS(
        Pipeline(tts._family, tts.params, Placement(backend=Backend("gpu")))
    )
    options = forced(tts._family, 1) | {"min_steps": 120, "max_steps": 120, "temperature": 1.0}
    speech = as_on_a_gpu.speak(TEXT, logprobs=True, **options)
    assert error_of(speech.logprobs, model(case).score(TEXT, speech)) < BOUNDS[case]


@pytest.mark.parametrize(
    ("case", "fault", "path"),
    [
        ("audex/hybrid", state_in_bfloat16, decoded),
        ("outetts/qwen3", angles_in_bfloat16, decoded),
        ("higgs/tiny", angles_in_bfloat16, scored),
        *(pytest.param(case, sums_in_bfloat16, scored, marks=exhaustive) for case in BOUNDS),
    ],
)
def test_a_planted_fault_exceeds_the_bound(case, fault, path, model, in_bfloat16):
    want = scored(model(case), case)
    with planted(fault):
        got = path(in_bfloat16(case), case)
    assert error_of(got, want) > BOUNDS[case]
